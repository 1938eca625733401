#include "engine/messages.hpp"

#include <algorithm>

#include "base/wire.hpp"

namespace tandem {
namespace {

template <typename T, typename Type>
concept Is = std::same_as<std::remove_const_t<T>, Type>;

void carry(auto& wire, Is<SampledToken> auto& token) {
  wire.values(token.id, token.logprob, token.finite, token.top_count);
  wire.run(token.top, std::clamp(token.top_count, 0, kMaxTopLogprobs));
}

void carry(auto& wire, Is<Submit> auto& order) {
  auto& what = order.submission;
  wire.values(order.lane, what.id, what.max_tokens, what.sampling, what.min_tokens);
  wire.lists(what.prompt, what.stop_tokens, what.biases);
}

void carry(auto& wire, Is<Cancel> auto& order) { wire.values(order.lane, order.id); }
void carry(auto& /*wire*/, Is<SendStats> auto& /*order*/) {}
void carry(auto& /*wire*/, Is<Stop> auto& /*order*/) {}

void carry(auto& wire, Is<StepPlan> auto& plan) {
  wire.values(plan.step, plan.leg);
  wire.lists(plan.head_input);
  wire.length(plan.sequences);
  for (auto& one : plan.sequences) {
    wire.values(one.slot, one.start, one.prompt_tokens, one.logit_rows, one.sampling, one.lane);
    wire.lists(one.tokens, one.pages, one.biases, one.skipped);
  }
}

void carry(auto& wire, Is<StepResult> auto& result) {
  wire.values(result.step);
  wire.lists(result.head_input);
  wire.length(result.tokens);
  for (auto& tokens : result.tokens) {
    wire.length(tokens);
    for (auto& token : tokens) carry(wire, token);
  }
}

void carry(auto& wire, Is<Report> auto& report) {
  wire.values(report.status, report.orders_obeyed);
  wire.length(report.events);
  for (auto& event : report.events) {
    wire.values(event.id, event.ending, event.cached_tokens);
    if (wire.present(event.token)) carry(wire, *event.token);
  }
}

void carry(auto& wire, Is<RankStats> auto& stats) {
  wire.values(stats.rank, stats.threads, stats.cpus, stats.weight_bytes, stats.decode_bytes,
              stats.kv_bytes, stats.peak_rss_bytes);
  wire.lists(stats.host, stats.device_id);
}

void carry(WireWriter& wire, const Order& order) {
  wire.values(static_cast<uint8_t>(order.index()));
  std::visit([&](const auto& kind) { carry(wire, kind); }, order);
}

template <size_t... kKinds>
void choose_kind(Order& order, size_t kind, std::index_sequence<kKinds...> /*all*/) {
  ((kind == kKinds ? void(order.emplace<kKinds>()) : void()), ...);
}

void carry(WireReader& wire, Order& order) {
  uint8_t index = 0;
  wire.values(index);
  choose_kind(order, index, std::make_index_sequence<std::variant_size_v<Order>>());
  std::visit([&](auto& kind) { carry(wire, kind); }, order);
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

template std::string pack(const Order&);
template std::string pack(const Report&);
template std::string pack(const StepResult&);
template std::string pack(const RankStats&);
template Order unpack(std::string_view);
template Report unpack(std::string_view);
template StepResult unpack(std::string_view);
template RankStats unpack(std::string_view);

}  // namespace tandem
