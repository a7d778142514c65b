// Neighbourhood attention on Hopper in up to three dimensions, with every option at run time.
//
// A block takes a tile of up to QUERIES queries, and walks its halo in boxes of up to KEYS keys,
// each of which is one TMA copy and one slab. The host shapes both for the grid and the window. Two
// warpgroups share the slabs, and mask only those that some query does not see whole. Blocks are
// persistent, and the loader runs ahead into the next job.
#include "hopper_rows.cuh"
#include "neighborhood_loader.cuh"

namespace neighborhood {

constexpr int GROUP_REGISTERS = 232, LOADER_REGISTERS = 40;

struct Results {
  T* out;
  float* lse;
  bool has_lse;
};

struct Group {
  using Math = Overlap<T, DIM, KEYS, true>;

  // This thread's two queries.
  struct Queries {
    Span seen[2][AXES];
    int rows[2];  // of the output, or -1 for a query that is not the tile's own
  };

  const Problem& p;
  const Results& results;
  Shared& shared;
  float scale;
  int warp;
  u32 position = 0;  // of the keys in hand

  __device__ void attend_all() {
    u32 turn = 0;
#pragma unroll 1
    for (u32 index = blockIdx.x; index < p.jobs; index += gridDim.x) attend(turn++);
  }

  __device__ void attend(u32 turn) {
    Math math;
    math.scale = scale;
    shared.query_ring().wait_full(turn);
    load_queries(math, shared.queries(turn));
    const Job& job = shared.job(turn);
    // Through a reduction, so that the rings' addresses stay in uniform registers.
    const u32 end = position + 2 * __reduce_or_sync(ALL_LANES, job.slabs);
    const Queries queries = find_queries(job);
    shared.query_ring().release(turn);

    do {
      math.start_scores(landed(position));
      u32 masks[2];
      const bool masked = find_masks(queries, masks);
      wait_for_products();
      pin(math.scores);
      if (masked) Math::hide(math.scores, masks);
      math.weigh_exactly();
      shared.key_ring().release(position);
    } while (!run_ahead(math, queries, end));

    pin(math.out);
    math.start_values(landed(position - 1));
    math.finish_values();
    shared.key_ring().release(position - 1);
    write(math, queries);
  }

  // Goes on to the job's end, or to a slab that must be scored again. True at the end.
  __device__ bool run_ahead(Math& math, const Queries& queries, u32 end) {
#pragma unroll 1
    while ((position += 2) != end) {
      pin(math.out);
      math.start_scores(landed(position));
      math.start_values(landed(position - 1));
      u32 masks[2];
      const bool masked = find_masks(queries, masks);
      wait_for_products<1>();
      pin(math.scores);
      if (masked) Math::hide(math.scores, masks);
      math.open_eyes();
      math.exponentiate(scale);
      const bool weighed = math.settle(warp / 4);
      shared.key_ring().release(position - 1);
      if (!weighed) return false;
      shared.key_ring().release(position);
    }
    return true;
  }

  __device__ u32 landed(u32 at) const {
    shared.key_ring().wait_full(at);
    return shared.keys(at);
  }

  __device__ void load_queries(Math& math, u32 buffer) const {
    const int lane = fresh_lane();
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
      const u32 chunk = swizzled<Buffer::WIDTH>(16 * warp + lane % 16, step % 4 * 2 + lane / 16);
      load_fragment(math.q + 4 * step, buffer + step / 4 * Buffer::PANEL_BYTES + chunk);
    }
    pin(math.q);
  }

  __device__ Queries find_queries(const Job& job) const {
    Queries queries;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int at[AXES];
      locate(16 * warp + threadIdx.x % 32 / 4 + 8 * r, p.axes[1].tile, p.axes[2].tile, at);
      u32 row = job.first_row;
      bool own = true;
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis) {
        const Place place = job.places[axis];
        const int query = place.origin + at[axis];
        queries.seen[r][axis] = p.axes[axis].seen(place, query);
        own &= query >= place.first && query <= place.last;
        row += u32(query) * p.axes[axis].dilation * p.rows_per_token(axis);
      }
      queries.rows[r] = own ? row : -1;
    }
    __syncwarp();  // every lane has the job before one of them frees it
    return queries;
  }

  // False if every query sees the whole slab.
  __device__ bool find_masks(const Queries& queries, u32 (&masks)[2]) const {
    const Slab slab = shared.slab(position);
    masks[0] = masks[1] = 0;
    if (slab.kind == Slab::MASKED) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        masks[r] = shared.masks.within(p.axes, queries.seen[r], slab.origin);
      }
    } else if (slab.kind == Slab::ADDITIONAL) {
      masks[0] = masks[1] = MaskTable::leading(slab.origin[0]);
    }
    pin(masks);
    return __any_sync(ALL_LANES, slab.kind != Slab::WHOLE);
  }

  __device__ void write(Math& math, const Queries& queries) const {
    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = math.total(r);
      inverse[r] = __fdividef(1, total);
      if (results.has_lse && queries.rows[r] >= 0 && threadIdx.x % 4 == 0) {
        results.lse[queries.rows[r]] = (math.reference[r] + __log2f(total)) * 0.69314718f;
      }
    }
    math.shrink_out(inverse);
    u32 rows[DIM / 4];
    pack_all<T>(math.out, rows);
    store_rows(rows, results.out, DIM, queries.rows);
  }
};

#define MAP const __grid_constant__ jitkern::TensorMap
#define AXIS(a) \
  int length_##a, int window_##a, int stride_##a, int dilation_##a, int causal_##a, int tile_##a, \
      int tiles_##a
#define AXIS_OF(a) \
  Axis{length_##a, window_##a, stride_##a, dilation_##a, causal_##a, tile_##a, tiles_##a, box_##a}
#define STEPS(x) int x##_t, int x##_h, int x##_w, int x##_head
#define SOURCE_OF(x) Source{x, x##_head, {x##_t, x##_h, x##_w}}

__global__ void __launch_bounds__(JITKERN_THREADS, 1) neighborhood_general(
    MAP q, MAP k, MAP v, MAP more_k, MAP more_v, T* out, float* lse,
    AXIS(t), AXIS(h), AXIS(w), int heads, int heads_per_key, int additional, int has_lse,
    float scale, int box_t, int box_h, int box_w, int heads_together, int jobs,
    STEPS(q), STEPS(k), STEPS(v), int more_k_head, int more_v_head) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem p{{AXIS_OF(t), AXIS_OF(h), AXIS_OF(w)},
                  heads, heads_per_key, heads_together, additional, jobs};
  const int warp = warp_index();
  shared.query_ring().init(1, 4 * GROUPS);
  shared.key_ring().init(1, 4 * GROUPS);
  shared.zero_spare_rows(p.tile_rows(), p.box_rows());
  shared.masks.fill(p.axes, warp);
  fence_async_proxy();
  __syncthreads();

  if (warp / 4 == GROUPS) {
    shrink_registers<LOADER_REGISTERS>();
    if (warp % 4 == 0 && is_elected()) {
      Loader{p, shared, SOURCE_OF(q), SOURCE_OF(k), SOURCE_OF(v), Source{more_k, more_k_head},
             Source{more_v, more_v_head}}.load_all();
    }
  } else {
    grow_registers<GROUP_REGISTERS>();
    Group{p, Results{out, lse, has_lse != 0}, shared, scale, warp}.attend_all();
  }
}

}  // namespace neighborhood
