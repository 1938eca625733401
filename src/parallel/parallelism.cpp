#include "parallel/parallelism.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

constexpr size_t kMostListed = 12;

/// Empty if there is none.
std::string objection_to(const Parallelism& asked, const ModelShape& shape, int ranks) {
  if (asked.expert && shape.experts.count == 0) {
    return "--enable-expert-parallel needs a model with experts";
  }
  if (asked.tensor % asked.dp_groups() != 0) {
    return fmt::format("under --enable-dp-attention, -dp {} must divide -tp {}", asked.data,
                       asked.tensor);
  }
  if (asked.pipeline > shape.layers) {
    return fmt::format("-pp {} needs a layer for each stage, and the model has {}", asked.pipeline,
                       shape.layers);
  }
  const int64_t needed = int64_t{asked.tensor} * asked.pipeline * asked.replicas();
  if (needed == ranks) return "";
  return fmt::format("{} takes {}, but {} {} started", asked.flags(), counted(needed, "rank"),
                     ranks, ranks == 1 ? "was" : "were");
}

}  // namespace

std::string Parallelism::flags() const {
  std::string text = fmt::format("-tp {}", tensor);
  if (pipeline > 1) text += fmt::format(" -pp {}", pipeline);
  if (data > 1) text += fmt::format(" -dp {}", data);
  if (dp_attention) text += " --enable-dp-attention";
  if (expert) text += " --enable-expert-parallel";
  return text;
}

std::vector<Parallelism> parallelisms_for(const ModelShape& shape, int ranks) {
  std::vector<Parallelism> all;
  for (int tensor = ranks; tensor >= 1; --tensor) {
    for (int pipeline = ranks / tensor; pipeline >= 1; --pipeline) {
      if (ranks % (tensor * pipeline) != 0 || pipeline > shape.layers) continue;
      const int replicas = ranks / tensor / pipeline;
      all.push_back({tensor, pipeline, replicas});
      if (shape.experts.count == 0 || tensor == 1 || replicas > 1) continue;
      all.push_back({tensor, pipeline, 1, true});
      for (int dp_groups = 2; dp_groups <= tensor; ++dp_groups) {
        if (tensor % dp_groups != 0) continue;
        for (const bool expert : {false, true})
          all.push_back({tensor, pipeline, dp_groups, expert, true});
      }
    }
  }
  return all;
}

Parallelism complete(const ParallelismRequest& request, const ModelShape& shape, int ranks) {
  Parallelism asked{1, request.pipeline.value_or(1), request.data.value_or(1), request.expert,
                    request.dp_attention};
  asked.tensor = request.tensor.value_or(std::max(ranks / asked.pipeline / asked.replicas(), 1));
  if (asked.expert && !asked.dp_attention && asked.data > 1) {
    // As in vLLM, where -tp counts one DP group's ranks and the experts lie on all.
    asked.tensor *= asked.data;
    asked.dp_attention = true;
  } else if (asked.dp_attention) {
    asked.data = request.data.value_or(asked.tensor);
  }
  asked.dp_attention &= asked.data > 1;
  const std::string objection = objection_to(asked, shape, ranks);
  if (objection.empty()) return asked;

  std::vector<Parallelism> possible = parallelisms_for(shape, ranks);
  std::erase_if(possible, [&](const Parallelism& one) {
    return one.expert || (one.dp_attention && !request.dp_attention);
  });
  std::string list;
  for (size_t i = 0; i < std::min(possible.size(), kMostListed); ++i) {
    list += fmt::format("{}\"{}\"", i == 0 ? "" : ", ", possible[i].flags());
  }
  refuse("{}; on {} use {}{}, or leave these flags out and Tandem chooses", objection,
         counted(ranks, "rank"), list, possible.size() > kMostListed ? ", ..." : "");
}

bool uses_micro_batches(const ModelShape& shape, const Parallelism& parallelism, bool gpu,
                        double rows) {
  // Each half reads the weights, and this many rows for each weight keep that cheap.
  const double least_rows = gpu ? 256 : 32;
  const ExpertShape& experts = shape.experts;
  const double rows_a_weight = experts.count > 0 ? rows * experts.chosen / experts.count : rows;
  return parallelism.tensor > 1 && parallelism.dp_groups() == 1 && rows_a_weight >= least_rows;
}

}  // namespace tandem
