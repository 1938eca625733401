// Each line of input has StructuredOutputs' fields, `texts` to match and a number of `samples`.

#include <iostream>
#include <nlohmann/json.hpp>

#include "grammar/structural_tag.hpp"
#include "tandem/error.hpp"
#include "tests/grammar/byte_model.hpp"

int main() try {
  using namespace tandem;
  using Json = nlohmann::json;
  grammar::Compiler compiler(test::byte_tokens());
  const std::atomic<bool> abandoned = false;
  for (std::string line; std::getline(std::cin, line);) {
    const Json asked = Json::parse(line);
    const StructuredOutputs outputs{asked.value("json", ""), asked.value("regex", ""),
                                    asked.value("choice", std::vector<std::string>()),
                                    asked.value("grammar", ""), asked.value("structural_tag", "")};
    Json reply = {{"matched", Json::array()}, {"samples", Json::array()}};
    try {
      const auto compiled = compiler.compile(
          grammar::source_of(outputs, asked.value("reasoning", Reasoning::kNever), ""), abandoned);
      for (const std::string text : asked["texts"]) {
        reply["matched"].push_back(test::matches(grammar::Matcher(compiled), text));
      }
      std::mt19937 random(0);
      for (int i = 0; i < asked["samples"]; ++i) {
        if (auto text = test::random_answer(grammar::Matcher(compiled), random, 2000))
          reply["samples"].push_back(*text);
      }
    } catch (const Error& error) {
      reply = {{"refused", error.what()}};
    }
    std::cout << reply << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
