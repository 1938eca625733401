#pragma once

#include <nlohmann/json.hpp>

#include <fmt/format.h>
#include <algorithm>
#include <string>
#include <vector>
#include "launcher/console.hpp"
#include "tandem/engine.hpp"

namespace tandem::cli {

using Json = nlohmann::ordered_json;

inline Json layout_json(const EngineInfo& info) {
  Json layout = {{"tp", info.tensor_parallel_size},
                 {"pp", info.pipeline_parallel_size},
                 {"dp", info.data_parallel_size}};
  if (info.expert_parallel) layout["expert_parallel"] = true;
  if (info.dp_attention) layout["dp_attention"] = true;
  return layout;
}

inline Json ranks_json(Engine& engine) {
  Json ranks = Json::array();
  for (const RankStats& rank : engine.rank_stats()) {
    ranks.push_back({{"rank", rank.rank},
                     {"host", rank.host},
                     {"device", engine.info().device},
                     {"device_id", rank.device_id},
                     {"threads", rank.threads},
                     {"cpus", rank.cpus},
                     {"weight_bytes", rank.weight_bytes},
                     {"decode_bytes", rank.decode_bytes},
                     {"kv_bytes", rank.kv_bytes},
                     {"peak_rss_bytes", rank.peak_rss_bytes}});
  }
  return ranks;
}

inline void emit_json(const Json& object) { emit(object.dump() + "\n"); }

using Row = std::vector<std::string>;

/// The first `text_columns` are aligned to the left, and the rest to the right.
inline void print_rows(const std::vector<Row>& rows, size_t text_columns) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += i < text_columns ? fmt::format("{:<{}}  ", row[i], widths[i])
                               : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    emit(line.erase(line.find_last_not_of(' ') + 1) + "\n");
  }
}

}  // namespace tandem::cli
