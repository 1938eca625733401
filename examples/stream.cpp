// Streams one answer on one rank: stream MODEL [PROMPT]

#include <iostream>
#include <tandem/tandem.hpp>

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: stream MODEL [PROMPT]\n";
    return 2;
  }
  try {
    tandem::Engine engine({.model = argv[1]});
    const char* prompt = argc > 2 ? argv[2] : "Who are you?";
    for (const tandem::Token& token : engine.generate({.messages = {{"user", prompt}}})) {
      std::cout << token.text << std::flush;
    }
    std::cout << '\n';
  } catch (const tandem::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
