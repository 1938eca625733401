#include "worker/device_times.hpp"

#include <algorithm>

#include "util/wire.hpp"

namespace tandem {

DeviceTimes::DeviceTimes(Control& control, std::vector<int> group)
    : control_(control), group_(std::move(group)), unsettled_(group_.size()) {}

void DeviceTimes::add(StepSpans step) {
  if (control_.rank() == 0) {
    computing_ += step.computing;
    collectives_.network += step.sending;
    unsettled_[0].push_back(std::move(step.collectives));
    settle();
  } else if (std::ranges::count(group_, control_.rank()) != 0) {
    std::string bytes;
    WireWriter(bytes).lists(step.collectives);
    control_.post(0, Channel::kTimes, std::move(bytes));
  }
}

void DeviceTimes::settle() {
  while (group_.size() > 1) {
    const std::optional<RankMessage> message = control_.poll(Channel::kTimes);
    if (!message) break;
    const auto member = std::ranges::find(group_, message->from) - group_.begin();
    WireReader(message->bytes).lists(unsettled_[member].emplace_back());
  }
  while (std::ranges::none_of(unsettled_, [](const auto& steps) { return steps.empty(); })) {
    const std::vector<float>& own = unsettled_[0].front();
    for (size_t i = 0; i < own.size(); ++i) {
      float least = own[i];
      for (const auto& steps : unsettled_) least = std::min(least, steps.front().at(i));
      collectives_.network += Seconds(least);
      collectives_.waiting += Seconds(own[i] - least);
    }
    for (auto& steps : unsettled_) steps.pop_front();
  }
}

void DeviceTimes::finish() {
  control_.flush(Channel::kTimes);
  control_.wait(Awaited::work(), [&] {
    if (control_.rank() == 0) settle();
    return unsettled_[0].empty();
  });
}

}  // namespace tandem
