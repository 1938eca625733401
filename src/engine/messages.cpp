#include "engine/messages.hpp"

#include <algorithm>

#include "util/wire.hpp"

namespace tandem {
namespace {

template <typename T, typename Type>
concept Is = std::same_as<std::remove_const_t<T>, Type>;

void carry(auto& wire, Is<SampledToken> auto& token) {
  wire.values(token.id, token.logprob, token.finite, token.top_count);
  wire.run(token.top, std::clamp(token.top_count, 0, kMaxTopLogprobs));
}

void carry(auto& wire, Is<Submit> auto& command) {
  auto& what = command.submission;
  wire.values(command.dp_group, what.id, what.max_tokens, what.sampling, what.min_tokens,
              what.masked, what.scores_prompt, what.group);
  wire.lists(what.prompt, what.stop_tokens, what.biases, what.cache_salt, command.grammar);
}

void carry(auto& wire, Is<UseTokens> auto& command) {
  wire.lists(command.tokens.bytes, command.tokens.ends, command.tokens.stop_ids);
}

void carry(auto& wire, Is<Cancel> auto& command) { wire.values(command.id); }
void carry(auto& wire, Is<MaskChanges> auto& command) {
  wire.values(command.words);
  wire.lists(command.runs);
}
void carry(auto& /*wire*/, Is<SendStats> auto& /*command*/) {}
void carry(auto& /*wire*/, Is<Stop> auto& /*command*/) {}

void carry(auto& wire, Is<StepPlan> auto& plan) {
  wire.values(plan.step);
  wire.length(plan.sequences);
  for (auto& one : plan.sequences) {
    wire.values(one.slot, one.start, one.prompt_tokens, one.logit_rows, one.sampling, one.dp_group,
                one.kept_pages, one.masked, one.anchor, one.drafts, one.next_drafts, one.state);
    wire.lists(one.tokens, one.pages, one.biases, one.skipped, one.targets);
  }
}

void carry(auto& wire, Is<StepResult> auto& result) {
  wire.values(result.step, result.seconds, result.drafting_seconds);
  wire.lists(result.drafts);
  wire.length(result.tokens);
  for (auto& tokens : result.tokens) {
    wire.length(tokens);
    for (auto& token : tokens) carry(wire, token);
  }
}

void carry(auto& wire, Is<Report> auto& report) {
  wire.values(report.status, report.commands_done);
  wire.length(report.events);
  for (auto& event : report.events) {
    wire.values(event.id, event.ending, event.cached_tokens, event.scored, event.error_kind,
                event.seconds_run);
    wire.lists(event.error);
    if (wire.present(event.token)) carry(wire, *event.token);
  }
}

void carry(auto& wire, Is<RankStats> auto& stats) {
  wire.values(stats.rank, stats.threads, stats.cpus, stats.weight_bytes, stats.decode_bytes,
              stats.kv_bytes, stats.peak_rss_bytes);
  wire.lists(stats.host, stats.device_id);
}

void carry(WireWriter& wire, const Command& command) {
  wire.values(static_cast<uint8_t>(command.index()));
  std::visit([&](const auto& kind) { carry(wire, kind); }, command);
}

template <size_t... kKinds>
void choose_kind(Command& command, size_t kind, std::index_sequence<kKinds...> /*all*/) {
  ((kind == kKinds ? void(command.emplace<kKinds>()) : void()), ...);
}

void carry(WireReader& wire, Command& command) {
  uint8_t index = 0;
  wire.values(index);
  choose_kind(command, index, std::make_index_sequence<std::variant_size_v<Command>>());
  std::visit([&](auto& kind) { carry(wire, kind); }, command);
}

}  // namespace

template <typename Message>
std::string pack(const Message& message) {
  std::string bytes;
  WireWriter wire(bytes);
  carry(wire, message);
  return bytes;
}

template <typename Message>
Message unpack(std::string_view bytes) {
  Message message;
  WireReader wire(bytes);
  carry(wire, message);
  return message;
}

template std::string pack(const Command&);
template std::string pack(const Report&);
template std::string pack(const StepResult&);
template std::string pack(const RankStats&);
template Command unpack(std::string_view);
template Report unpack(std::string_view);
template StepResult unpack(std::string_view);
template RankStats unpack(std::string_view);

}  // namespace tandem
