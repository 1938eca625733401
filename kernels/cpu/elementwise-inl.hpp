// Part of vector_kernels.cpp: kernels over one row.
// NOLINTBEGIN(misc-definitions-in-headers)

void add(const float* addend, float* total, int64_t count) {
  const Wide tag;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreU(hn::Add(hn::LoadU(tag, total + i), hn::LoadU(tag, addend + i)), tag, total + i);
  }
  for (; i < count; ++i) total[i] += addend[i];
}

void add_weighted(const float* addend, float weight, float* total, int64_t count) {
  const Wide tag;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vector term = hn::Mul(hn::Set(tag, weight), hn::LoadU(tag, addend + i));
    hn::StoreU(hn::Add(hn::LoadU(tag, total + i), term), tag, total + i);
  }
  for (; i < count; ++i) total[i] += weight * addend[i];
}

void rms_norm(const float* x, const float* weight, float epsilon, float* out, int64_t count) {
  const Wide tag;
  const int64_t whole = count / kLanes * kLanes;
  Vector squares = hn::Zero(tag);
  for (int64_t i = 0; i < whole; i += kLanes) {
    const Vector value = hn::LoadU(tag, x + i);
    squares = hn::MulAdd(value, value, squares);
  }
  float total = sum_of(squares);
  for (int64_t i = whole; i < count; ++i) total += x[i] * x[i];

  const float scale = 1 / std::sqrt(total / static_cast<float>(count) + epsilon);
  for (int64_t i = 0; i < whole; i += kLanes) {
    const Vector scaled = hn::Mul(hn::LoadU(tag, x + i), hn::Set(tag, scale));
    hn::StoreU(hn::Mul(scaled, hn::LoadU(tag, weight + i)), tag, out + i);
  }
  for (int64_t i = whole; i < count; ++i) out[i] = x[i] * scale * weight[i];
}

/// 1 / sigmoid(x)
template <typename Tag>
HWY_INLINE hn::Vec<Tag> inverse_sigmoid(Tag tag, hn::Vec<Tag> x) {
  return hn::Add(hn::Set(tag, 1.0F), hn::Exp(tag, hn::Min(hn::Neg(x), hn::Set(tag, 88.0F))));
}

template <typename Tag>
HWY_INLINE void swiglu_lanes(Tag tag, const float* gate, const float* up, float* out) {
  const auto x = hn::LoadU(tag, gate);
  hn::StoreU(hn::Mul(hn::Div(x, inverse_sigmoid(tag, x)), hn::LoadU(tag, up)), tag, out);
}

void swiglu(const float* gate, const float* up, float* out, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) swiglu_lanes(Wide(), gate + i, up + i, out + i);
  for (; i < count; ++i) swiglu_lanes(Single(), gate + i, up + i, out + i);
}

LogitSummary summarise(const float* logits, int64_t count) {
  const Wide tag;
  const int64_t whole = count / kLanes * kLanes;
  Vector highest = hn::Set(tag, kMinusInfinity);
  Vector poison = hn::Zero(tag);  // x * 0 is NaN exactly when x is not finite
  for (int64_t i = 0; i < whole; i += kLanes) {
    const Vector value = hn::LoadU(tag, logits + i);
    highest = hn::Max(highest, value);
    poison = hn::MulAdd(value, hn::Zero(tag), poison);
  }
  float max = max_of(highest);
  for (int64_t i = whole; i < count; ++i) max = std::max(max, logits[i]);

  // Short runs keep a large vocabulary's many tiny terms from being rounded away.
  constexpr int64_t kRun = 64 * kLanes;
  double total = sum_of(poison);
  for (int64_t begin = 0; begin < whole; begin += kRun) {
    Vector sum = hn::Zero(tag);
    for (int64_t i = begin; i < std::min(begin + kRun, whole); i += kLanes) {
      sum = hn::Add(sum, hn::Exp(tag, hn::Sub(hn::LoadU(tag, logits + i), hn::Set(tag, max))));
    }
    total += sum_of(sum);
  }
  for (int64_t i = whole; i < count; ++i) total += std::exp(logits[i] - max) + logits[i] * 0;
  return {max, static_cast<float>(total)};
}

// NOLINTEND(misc-definitions-in-headers)
