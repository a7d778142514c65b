// Enough of CUDA and of PTX to run our kernels' logic on a CPU, one block at a time.
//
// Each thread is a fibre. Warps advance at random rates, a copy's target is poisoned at once and
// filled later, and a product reads its operands as early or as late as PTX allows. So a missing
// wait or an early release gives a wrong result, and a deadlock is reported. Fences are left out.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __align__(bytes)
#define __launch_bounds__(...)

using std::max, std::min;
struct __nv_bfloat16 { unsigned short bits; };
struct __half { unsigned short bits; };
struct __nv_fp8_e4m3 { unsigned char bits; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
struct { unsigned x; } threadIdx, blockIdx, gridDim;
extern "C" { alignas(1024) char shared_memory[228 << 10]; }

namespace jitkern {
struct TensorMap { char* base; long shape[5], strides[5], box[5]; };  // innermost first
}

namespace emulator {

using u32 = unsigned;
using u64 = unsigned long long;

enum Kind { BF16, F16, S8, U8, E4M3, TF32 };

struct Product {
  int columns;
  Kind kind;
  bool add, b_by_rows;
  float* d;
  const u32* a;  // or null, for a_shared
  u64 a_shared, b;
};

struct Thread {
  ucontext_t start;
  jmp_buf paused;
  std::unique_ptr<char[]> stack{new char[1 << 17]};
  std::function<bool()> ready;
  bool started = false, ended = false;
  u32 meetings = 0;
  std::deque<Product> products;
  std::vector<std::pair<u32, const void*>> chunks;  // that `cp.async` has yet to copy
  struct { std::array<u32*, 4> d; std::array<u32, 4> a; std::array<u32, 2> b; } fragments;
};

struct Meeting { u32 arrived = 0, round = 0; bool votes = false, outcome = false; };
struct Warp { Meeting meeting; std::array<u32, 32> values[2]; std::deque<int> commits; };
struct Barrier { int expected, pending, bytes = 0, phase = 0; };

struct Block {
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::map<u32, Meeting> named;
  std::map<u32, Barrier> barriers;
  std::vector<std::function<void()>> copies;
  jmp_buf scheduler;
};

Block* block;
std::minstd_rand dice;

Thread& self() { return block->threads[threadIdx.x]; }
Warp& warp() { return block->warps[threadIdx.x / 32]; }
int lane() { return threadIdx.x % 32; }

// Not by `swapcontext`, which makes a system call.
void wait_until(std::function<bool()> ready) {
  if (ready()) return;
  self().ready = ready;
  if (!_setjmp(self().paused)) _longjmp(block->scheduler, 1);
}

void meet(Meeting& meeting, u32 count, std::function<void()> by_the_last = [] {}) {
  if (++meeting.arrived < count) {
    return wait_until([&meeting, round = meeting.round] { return meeting.round != round; });
  }
  by_the_last();
  meeting = {0, meeting.round + 1, false, meeting.votes};
}

bool any_among(Meeting& meeting, u32 count, bool vote) {
  meeting.votes |= vote;
  meet(meeting, count);
  return meeting.outcome;
}

const std::array<u32, 32>& gather(u32 value) {
  auto& values = warp().values[self().meetings++ % 2];
  values[lane()] = value;
  meet(warp().meeting, 32);
  return values;
}

void arrive(u32 address, int arrivals = 1, int bytes = 0) {
  Barrier& b = block->barriers.at(address);
  b.pending -= arrivals, b.bytes += bytes;
  if (b.pending == 0 && b.bytes == 0) b.pending = b.expected, b.phase ^= 1;
}

void wait_barrier(u32 address, int parity) {
  wait_until([&b = block->barriers.at(address), parity] { return b.phase != parity; });
}

char* swizzled(u32 address, int width) {
  return shared_memory + (address ^ (address >> 3 & (width - 16)));
}

void load_box(u32 to, const jitkern::TensorMap* map, u32 barrier, std::array<int, 5> origin) {
  const int rows = map->box[1] * map->box[2] * map->box[3] * map->box[4];
  const int size = map->strides[0], width = size * map->box[0], bytes = rows * width;
  memset(shared_memory + to, 0xFF, bytes);
  block->copies.push_back([=, map = *map] {
    for (int chunk = 0; chunk < bytes / 16; ++chunk) {
      long offset = 0, rest = chunk * 16 / size;
      bool inside = true;
      for (int axis = 0; axis < 5; rest /= map.box[axis++]) {
        const long at = origin[axis] + rest % map.box[axis];
        inside &= at >= 0 && at < map.shape[axis];
        offset += at * map.strides[axis];
      }
      const char zeros[16] = {};
      memcpy(swizzled(to + 16 * chunk, width), inside ? map.base + offset : zeros, 16);
    }
    arrive(barrier, 0, -bytes);
  });
}

void load_bytes(u32 to, const void* from, int bytes, u32 barrier) {
  memset(shared_memory + to, 0xFF, bytes);
  block->copies.push_back([=] {
    memcpy(shared_memory + to, from, bytes);
    arrive(barrier, 0, -bytes);
  });
}

// With no source, it is zeros.
void load_chunk(u32 to, const void* from) {
  static const char zeros[16] = {};
  memset(shared_memory + to, 0xFF, 16);
  self().chunks.push_back({to, from ? from : zeros});
}

void wait_for_chunks() {
  for (auto [to, from] : std::exchange(self().chunks, {})) memcpy(shared_memory + to, from, 16);
}

void load_transposed(u32 from, std::array<u32*, 4> words) {
  const auto rows = gather(from);
  for (int i = 0; i < 8; ++i) {
    const u32 row = rows[i / 2 * 8 + lane() % 4 * 2 + i % 2];
    memcpy((char*)words[i / 2] + i % 2 * 2, shared_memory + row + lane() / 4 * 2, 2);
  }
}

void load_matrices(u32 from, std::array<u32*, 4> words) {
  const auto rows = gather(from);
  for (int i = 0; i < 4; ++i) {
    memcpy(words[i], shared_memory + rows[8 * i + lane() / 4] + lane() % 4 * 4, 4);
  }
}

void store_matrices(u32 to, std::array<u32, 4> words) {
  const auto rows = gather(to);
  for (int i = 0; i < 4; ++i) {
    memcpy(shared_memory + rows[8 * i + lane() / 4] + lane() % 4 * 4, &words[i], 4);
  }
  gather(0);
}

float widen(unsigned short bits, bool bf16) {
  return bf16 ? std::bit_cast<float>(u32(bits) << 16) : float(std::bit_cast<_Float16>(bits));
}

u32 narrow(float value, bool bf16) {
  if (value != value) return 0x7FFF;
  if (!bf16) return std::bit_cast<unsigned short>(_Float16(value));
  const u32 bits = std::bit_cast<u32>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float from_e4m3(u32 bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  if (exponent == 15 && mantissa == 7) return NAN;
  return ldexpf(mantissa + (exponent ? 8 : 0), max(exponent, 1) - 10) * (bits & 128 ? -1 : 1);
}

u32 to_e4m3(std::array<float, 4> values) {
  u32 bytes = 0;
  for (int i = 0; i < 4; ++i) {
    const float size = min(fabsf(values[i]), 448.f);
    const int exponent = size == size ? max(ilogbf(size), -6) : 0;
    const u32 bits = size == size ? (exponent + 6) * 8 + lrintf(ldexpf(size, 3 - exponent)) : 127;
    bytes |= (bits | std::signbit(values[i]) << 7) << 8 * i;
  }
  return bytes;
}

float relu(float value) { return value < 0 ? 0 : value; }

u32 multiply_pairs(u32 a, u32 b) {
  const auto half = [&](int shift) {
    return narrow(widen(a >> shift, true) * widen(b >> shift, true), true) << shift;
  };
  return half(0) | half(16);
}

// Up to one ulp off, as PTX allows, but exact for a power of two, as the hardware is.
float reciprocal(float x) {
  const float exact = 1 / x;
  if (!std::isnormal(exact)) return exact != exact || std::isinf(exact) ? exact : 0;
  const u32 bits = std::bit_cast<u32>(exact);
  return std::bit_cast<float>(bits << 9 ? bits + u32(dice() % 3) - 1 : bits);
}

float element(u32 bits, Kind kind) {
  if (kind == S8) return (signed char)bits;
  if (kind == U8) return bits & 255;
  if (kind == TF32) return std::bit_cast<float>(bits & ~0x1FFFu);
  return kind == E4M3 ? from_e4m3(bits) : widen(bits, kind == BF16);
}

// `along` counts bytes.
float operand(u64 descriptor, int row, int along, Kind kind) {
  const auto field = [&](int shift) { return u32(descriptor >> shift & 0x3FFF) << 4; };
  const bool is_swizzled = descriptor >> 62;
  const int width = is_swizzled ? 256 >> (descriptor >> 62) : 16;
  const u32 address =
      field(0) + row / 8 * field(32) + row % 8 * width + along / width * field(16) + along % width;
  const auto at = is_swizzled ? swizzled(address, width) : shared_memory + address;
  return element(kind == TF32 ? *(u32*)at : *(unsigned short*)at, kind);
}

// The warp's 16 rows of its oldest product.
void multiply() {
  Thread* lanes = &self() - lane();
  const Product p = lanes[0].products.front();
  const int size = p.kind == TF32 ? 4 : p.kind == BF16 || p.kind == F16 ? 2 : 1;
  float b[32][256];
  for (int k = 0; k < 32 / size; ++k) {
    for (int n = 0; n < p.columns; ++n) {
      b[k][n] = p.b_by_rows ? operand(p.b, k, n * size, p.kind) : operand(p.b, n, k * size, p.kind);
    }
  }
  for (int row = 0; row < 16; ++row) {
    const auto quad = [&](int lane) { return lanes[row % 8 * 4 + lane].products[0]; };
    float sums[256] = {};
    for (int at = 0; at < 32; at += size) {
      const float a =
          p.a ? element(quad(at % 16 / 4).a[at / 16 * 2 + row / 8] >> at % 4 * 8, p.kind)
              : operand(p.a_shared, threadIdx.x / 32 % 4 * 16 + row, at, p.kind);
      for (int n = 0; n < p.columns; ++n) sums[n] += a * b[at / size][n];
    }
    float* const owners[4] = {quad(0).d, quad(1).d, quad(2).d, quad(3).d};
    for (int n = 0; n < p.columns; ++n) {
      float& d = owners[n % 8 / 2][n / 8 * 4 + row / 8 * 2 + n % 2];
      if (p.kind == S8) {
        reinterpret_cast<int&>(d) = int(sums[n]) + (p.add ? reinterpret_cast<int&>(d) : 0);
      } else {
        d = sums[n] + (p.add ? d : 0);
      }
    }
  }
  for (int i = 0; i < 32; ++i) lanes[i].products.pop_front();
}

// `mma.sync`, on 16 rows and 8 columns.
template <Kind A, Kind B>
void multiply_fragments(std::array<u32*, 4> d, std::array<u32, 4> a, std::array<u32, 2> b) {
  self().fragments = {d, a, b};
  meet(warp().meeting, 32, [] {
    constexpr int SIZE = B == S8 ? 1 : 2;
    const auto of = [lanes = &self() - lane()](int row, int i) -> auto& {
      return lanes[row % 8 * 4 + i].fragments;
    };
    float sums[16][8] = {}, column[8];
    for (int at = 0; at < 32; at += SIZE) {
      const int i = at % 16 / 4, shift = at % 4 * 8;
      for (int n = 0; n < 8; ++n) column[n] = element(of(n, i).b[at / 16] >> shift, B);
      for (int row = 0; row < 16; ++row) {
        const float x = element(of(row, i).a[at / 16 * 2 + row / 8] >> shift, A);
        for (int n = 0; n < 8; ++n) sums[row][n] += x * column[n];
      }
    }
    for (int row = 0; row < 16; ++row) {
      for (int n = 0; n < 8; ++n) {
        u32& bits = *of(row, n / 2).d[row / 8 * 2 + n % 2];
        const float sum = sums[row][n];
        bits = B == S8 ? bits + int(sum) : std::bit_cast<u32>(std::bit_cast<float>(bits) + sum);
      }
    }
  });
}

void finish_commits(size_t pending) {
  auto& commits = warp().commits;
  for (size_t i = 0; i + pending < commits.size(); ++i) {
    for (; commits[i]; --commits[i]) multiply();
  }
}

void commit_products() {
  meet(warp().meeting, 32, [] {
    int fresh = self().products.size();
    for (int count : warp().commits) fresh -= count;
    warp().commits.push_back(fresh);
    if (dice() % 2) finish_commits(0);
  });
}

void wait_for_products(size_t pending) {
  meet(warp().meeting, 32, [pending] {
    finish_commits(pending);
    while (warp().commits.size() > pending) warp().commits.pop_front();
  });
}

std::function<void()> body;

void resume() {
  if (_setjmp(block->scheduler)) return;
  if (std::exchange(self().started, true)) _longjmp(self().paused, 1);
  setcontext(&self().start);
}

// Whether the block ran to its end.
bool run_block(int threads) {
  Block state{std::vector<Thread>(threads), std::vector<Warp>(threads / 32)};
  block = &state;
  memset(shared_memory, 0xFF, sizeof shared_memory);
  for (Thread& thread : state.threads) {
    getcontext(&thread.start);
    thread.start.uc_stack = {.ss_sp = thread.stack.get(), .ss_size = 1 << 17};
    const auto whole_life = [] { body(), self().ended = true, _longjmp(block->scheduler, 1); };
    makecontext(&thread.start, whole_life, 0);
  }
  std::vector<u32> delays(threads / 32 + 1);  // of each warp, and then of TMA
  for (int round = 0, ended = 0; ended < threads; ++round) {
    if (round % 256 == 0) {
      for (u32& delay : delays) delay = dice() % 4 ? 1 : 12;
    }
    bool alive = !state.copies.empty();
    if (alive && round % delays.back() == 0) {
      std::swap(state.copies[dice() % state.copies.size()], state.copies.back());
      state.copies.back()();
      state.copies.pop_back();
    }
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      if (self().ended || (self().ready && !self().ready())) continue;
      alive = true;
      if (round % delays[threadIdx.x / 32]) continue;
      resume();
      ended += self().ended;
    }
    if (!alive) return false;
  }
  return state.copies.empty();
}

template <class... Args> bool run(void kernel(Args...), int blocks, int threads, void** values) {
  body = [=] {
    [=]<size_t... I>(std::index_sequence<I...>) {
      kernel(*static_cast<Args*>(values[I])...);
    }(std::index_sequence_for<Args...>());
  };
  dice.seed(1);
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!run_block(threads)) return false;
  }
  return true;
}

}  // namespace emulator

template <class V> V __shfl_sync(unsigned, V value, int from, int width = 32) {
  const int lane = emulator::lane() / width * width + from % width;
  return std::bit_cast<V>(emulator::gather(std::bit_cast<unsigned>(value))[lane]);
}
template <class V> V __shfl_xor_sync(unsigned all, V value, int flip) {
  return __shfl_sync(all, value, emulator::lane() ^ flip);
}
template <class V> V __shfl_up_sync(unsigned all, V value, int by) {
  return __shfl_sync(all, value, emulator::lane() - (emulator::lane() < by ? 0 : by));
}
float __fmul_rn(float a, float b) {
  volatile float rounded = a * b;
  return rounded;
}

bool __any_sync(unsigned, bool vote) {
  return std::ranges::count(emulator::gather(vote), 1) > 0;
}
unsigned __ballot_sync(unsigned, bool vote) {
  const auto& bits = emulator::gather(unsigned(vote) << emulator::lane());
  return std::accumulate(bits.begin(), bits.end(), 0u);
}
int __reduce_add_sync(unsigned, int value) {
  const auto& values = emulator::gather(value);
  return std::accumulate(values.begin(), values.end(), 0u);
}
unsigned __reduce_or_sync(unsigned, unsigned value) {
  const auto& values = emulator::gather(value);
  return std::accumulate(values.begin(), values.end(), 0u, std::bit_or());
}
unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (; a; a >>= 8, b >>= 8) sum += (a & 255) * (b & 255);
  return sum;
}
int __vimax3_s32(int a, int b, int c) { return max({a, b, c}); }
unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    bytes |= ((picks & 4 ? high : low) >> picks % 4 * 8 & 255) << 8 * i;
  }
  return bytes;
}
void __syncwarp() { emulator::gather(0); }
void __syncthreads() { emulator::meet(emulator::block->named[0], emulator::block->threads.size()); }
unsigned __cvta_generic_to_shared(const void* at) { return (const char*)at - shared_memory; }
unsigned atomicAdd(unsigned* at, unsigned value) { return (*at += value) - value; }
unsigned atomicInc(unsigned* at, unsigned last) {
  return std::exchange(*at, *at < last ? *at + 1 : 0);
}
template <class V> V __ldg(const V* at) { return *at; }
template <class V> V __ldcs(const V* at) { return *at; }
template <class V> void __stcs(V* at, V value) { *at = value; }
float __int_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
float __fdividef(float a, float b) { return a / b; }
unsigned ticks() {
  static unsigned now;
  return ++now;
}
void __nanosleep(unsigned) {}
#define clock ticks
#define __log2f std::log2
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
