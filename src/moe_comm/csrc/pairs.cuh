// Sums of 16-byte vectors, in float32. `Pair` is two values of a row. The bits are those of
// Triton's `reduce`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace moe_comm {

__device__ inline float2 widen(__nv_bfloat162 pair) {
  const uint32_t bits = reinterpret_cast<uint32_t&>(pair);
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
}
__device__ inline float2 widen(__half2 pair) { return __half22float2(pair); }
__device__ inline float2 widen(float2 pair) { return pair; }
__device__ inline void narrow(float2 from, __nv_bfloat162& to) { to = __float22bfloat162_rn(from); }
__device__ inline void narrow(float2 from, __half2& to) { to = __float22half2_rn(from); }
__device__ inline void narrow(float2 from, float2& to) { to = from; }

template <typename Pair>
struct VectorSum {
  static constexpr int kPairs = sizeof(uint4) / sizeof(Pair);
  float2 totals[kPairs] = {};

  __device__ void add(uint4 vector, float weight) {
#pragma unroll
    for (int n = 0; n < kPairs; ++n) {
      const float2 value = widen(reinterpret_cast<Pair*>(&vector)[n]);
      totals[n] = {fmaf(weight, value.x, totals[n].x), fmaf(weight, value.y, totals[n].y)};
    }
  }

  __device__ uint4 rounded() const {
    uint4 vector;
#pragma unroll
    for (int n = 0; n < kPairs; ++n) narrow(totals[n], reinterpret_cast<Pair*>(&vector)[n]);
    return vector;
  }
};

}  // namespace moe_comm
