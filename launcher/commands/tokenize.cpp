#include <fmt/ranges.h>

#include "checkpoint/locate.hpp"
#include "core/error.hpp"
#include "launcher/commands/answer.hpp"
#include "launcher/commands/report.hpp"
#include "launcher/job.hpp"
#include "text/text_codec.hpp"

namespace tandem::cli {

void tokenize(const Invocation& invocation, Job& job) {
  job.on_leader([&] {
    const Request request = read_request(invocation);
    const EngineOptions& options = invocation.engine;
    std::filesystem::path folder = options.model;
    // A folder with only a tokenizer in it is enough here.
    const Reporter reporter = job.console().reporter();
    if (!options.tokenizer.empty()) {
      folder = locate_tokenizer(options.tokenizer, reporter, nullptr, options.download_dir);
    } else if (!TextCodec::exists_in(folder)) {
      folder = locate_model(options.model, options.revision, ModelFiles::kDescription, reporter, {},
                            nullptr, options.download_dir)
                   .path;
    }
    const Prompt prompt =
        TextCodec(folder, options.chat_template, options.default_chat_template_kwargs)
            .prepare(request);
    if (invocation.json) return emit_json({{"text", prompt.text}, {"token_ids", prompt.token_ids}});

    emit(fmt::format("{}\n{}\n", prompt.text, fmt::join(prompt.token_ids, ",")));
    job.console().log(LogLevel::kInfo, fmt::format("{} tokens", prompt.token_ids.size()));
  });
}

}  // namespace tandem::cli
