#include "launcher/commands/batch_results.hpp"

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

/// A kill leaves the start of a line, and a power cut may leave zeros in place of the rest.
bool could_be_torn(std::string_view text, std::string_view opening) {
  return opening.starts_with(text.substr(0, std::min(text.find('\0'), opening.size())));
}

}  // namespace

StoredResults::StoredResults(const std::filesystem::path& path)
    : path_(path), file_(path, std::ios::binary) {}

std::optional<StoredResult> StoredResults::next() {
  for (std::string text; std::getline(file_, text);) {
    ++line_number_;
    if (trimmed(text).empty()) continue;
    const std::string opening = server::result_opening(count_);
    const bool whole = !file_.eof() && text.starts_with(opening);
    if (const auto summary = whole ? server::summarise_result(text) : std::nullopt) {
      ++count_;
      end_ = file_.tellg();
      return StoredResult{*summary, text + '\n'};
    }
    if (file_.peek() != EOF || !could_be_torn(text, opening)) {
      refuse_line(fmt::format("request {}", count_ + 1));
    }
  }
  if (!file_.eof()) refuse("cannot read {} back: {}; check its permissions", path_, errno_text());
  return std::nullopt;
}

std::optional<StoredResult> StoredResults::next_for(BatchInput& input) {
  std::optional<StoredResult> result = next();
  const server::BatchLine* line = input.front();
  if (result && line == nullptr) {
    refuse("{} goes on at line {}, past the end of {}; resume with the input that made it", path_,
           line_number_, input.path());
  }
  if (result && !result->failed && !result->text.starts_with(server::result_opening(*line))) {
    refuse_line(fmt::format("line {} of {}", line->number, input.path()));
  }
  return result;
}

void StoredResults::refuse_line(const std::string& expected) const {
  refuse(
      "line {} of {} is not the result of {}; resume with the input that made it, or delete the "
      "results from that line on",
      line_number_, path_, expected);
}

}  // namespace tandem::cli
