#include "launcher/line_editor.hpp"

#include <histedit.h>
#include <poll.h>

#include <clocale>
#include <cstdio>

namespace tandem::cli {
namespace {

constexpr int kHistoryTurns = 1000;
/// Nobody types on this soon after Enter.
constexpr int kPasteGapMs = 20;

const char* prompt_text(EditLine* /*editor*/) { return "> "; }

unsigned char on_enter(EditLine* editor, int /*key*/) {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  if (poll(&input, 1, kPasteGapMs) > 0 && input.revents == POLLIN) {
    el_insertstr(editor, "\n");
    return CC_REFRESH;
  }
  el_push(editor, "\x1f");  // ^_
  return CC_NORM;
}

}  // namespace

LineEditor::LineEditor() : history_(history_init(), history_end), editor_(nullptr, el_end) {
  // Prompts are UTF-8, and libedit drops what its locale cannot decode.
  std::setlocale(LC_CTYPE, "C.UTF-8");
  editor_.reset(el_init("tandem", stdin, stderr, stderr));
  EditLine* editor = editor_.get();
  HistEvent event;
  ::history(history_.get(), &event, H_SETSIZE, kHistoryTurns);
  el_set(editor, EL_HIST, ::history, history_.get());
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_PROMPT, prompt_text);
  el_set(editor, EL_ADDFN, "enter", "End the turn, unless more is being pasted", on_enter);
  el_set(editor, EL_SETTY, "-d", "-intr", nullptr);
  constexpr const char* kKeys[][2] = {{"^J", "enter"},
                                      {"^M", "enter"},
                                      {"^_", "ed-newline"},
                                      {"^I", "ed-insert"},
                                      {"^C", "em-kill-line"},
                                      {"^W", "ed-delete-prev-word"},
                                      {"^R", "em-inc-search-prev"},
                                      {"\\e[3~", "ed-delete-next-char"}};
  for (const auto& [key, command] : kKeys) el_set(editor, EL_BIND, key, command, nullptr);
}

std::optional<std::string> LineEditor::read() {
  // libedit would show the prompt first, and a Ctrl-C right after it would still be a signal.
  el_set(editor_.get(), EL_PREP_TERM, 1);
  int count = 0;
  const char* line = el_gets(editor_.get(), &count);
  if (line == nullptr) {
    std::fputc('\n', stderr);
    return std::nullopt;
  }
  std::string turn = line;
  if (turn.ends_with('\n')) turn.pop_back();
  HistEvent event;
  if (!turn.empty()) ::history(history_.get(), &event, H_ENTER, turn.c_str());
  return turn;
}

}  // namespace tandem::cli
