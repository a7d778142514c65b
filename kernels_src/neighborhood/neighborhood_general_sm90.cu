// Neighbourhood attention on Hopper in up to three dimensions, with every option at run time.
//
// A pipeline takes a tile of up to QUERIES queries, and walks its halo in boxes of up to KEYS keys.
// The host shapes both for the grid and the window. A box is one TMA copy, and one KV tile of KEYS
// or FEWER_KEYS, which is masked unless every query sees all of it. Blocks are persistent, and a
// pipeline's producer runs ahead into its next work tile.
#include "neighborhood_producer_sm90.cuh"
#include "warp_rows.cuh"

namespace neighborhood {

constexpr int CONSUMER_REGISTERS = 232, PRODUCER_REGISTERS = 40;

struct Results {
  T* out;
  float* lse;
  bool has_lse;
};

template <int Keys> struct Consumer {
  using Math = Overlap<T, DIM, Keys, KEYS, true>;

  // This thread's two queries.
  struct Queries {
    Span seen[2][AXES];
    int rows[2];  // of the output, or -1 for a query that is not the tile's own
  };

  struct Masks {
    u32 bits[2];
    bool needed;
  };

  const Problem& p;
  const Results& results;
  Pipeline pipeline;
  const MaskTable& table;
  float scale;
  int warp;
  Stage stage;  // of the keys in hand
  u32 in_tile[2];  // this thread's queries, with a byte for each coordinate

  __device__ int first_row() const { return 16 * warp % QUERIES; }  // of this warp, in a tile

  __device__ void attend_all() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int at[AXES];
      locate(first_row() + threadIdx.x % 32 / 4 + 8 * r, p.axes[1].tile, p.axes[2].tile, at);
      in_tile[r] = at[0] | at[1] << 8 | at[2] << 16;
    }
    pipeline.full(stage).wait(stage.parity);
#pragma unroll 1
    for (u32 round = 0;; ++round) {
      pipeline.query_ring().wait_full(round);
      // Through a reduction, so that the stage stays in uniform registers.
      const int kv_tiles = __reduce_or_sync(ALL_LANES, pipeline.work(round).kv_tiles);
      if (!kv_tiles) return;
      attend(round, kv_tiles);
    }
  }

  __device__ void attend(u32 round, int kv_tiles) {
    Math math;
    math.scale = scale;
    fence_operand(in_tile);  // or it is unpacked once for all work tiles, into six registers
    const WorkTile& work = pipeline.work(round);
    load_queries(math);
    math.start_qk(pipeline.keys(stage));
    const Queries queries = find_queries(work);
    Masks masks = find_masks(queries, work.first_kv);
    __syncwarp();  // every lane has the work tile before one of them frees it
    pipeline.query_ring().release(round);

    while (true) {
      const Masks next = find_masks(queries, pipeline.following(stage));
      wgmma_wait();
      fence_operand(math.scores);
      if (masks.needed) Math::apply_mask(math.scores, masks.bits);
      math.softmax_exact(math.scale);
      masks = next;
      move_on(stage.next());
      if (run_ahead(math, queries, masks, kv_tiles)) break;
      math.start_qk(pipeline.keys(stage));
    }

    fence_operand(math.acc_o);
    pipeline.full(stage).wait(stage.parity);
    math.start_pv(pipeline.values(stage));
    math.finish_pv();
    write(math, queries);
  }

  // Goes on to the work tile's end, or to a KV tile that must be scored again. True at the end.
  __device__ bool run_ahead(Math& math, const Queries& queries, Masks& masks, int& kv_tiles) {
#pragma unroll 1
    while (--kv_tiles) {
      fence_operand(math.acc_o);
      pipeline.full(stage).wait(stage.parity);
      math.start_qk(pipeline.keys(stage));
      const KvTile& following = pipeline.following(stage);
      const bool masking = __any_sync(ALL_LANES, masks.needed | following.needs_mask);
      const bool has_first_keys = math.has_first_keys(masks.bits);
      math.start_pv(pipeline.values(stage));
      const Stage next_stage = stage.next();
      wgmma_wait<1>();
      fence_operand(math.scores);
      if (has_first_keys) {
        Math::apply_mask(math.scores, masks.bits);
        math.init_row_max();
      }
      // In one branch with the exponentials, masking takes the issue slots that they leave.
      Masks next{{~0u, ~0u}, false};
      if (masking) {
        Math::apply_mask(math.scores, masks.bits);
        next = find_masks(queries, following);
        math.exponentiate(scale);
        fence_operand(next.bits);
      } else {
        math.exponentiate(scale);
      }
      if (!math.finish_softmax(warp / 4)) return false;
      masks = next;
      move_on(next_stage);
    }
    return true;
  }

  __device__ void move_on(Stage next) {
    pipeline.empty(stage).arrive_for_warp();
    stage = next;
  }

  __device__ void load_queries(Math& math) const {
    const int lane = fresh_lane();
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
      const u32 chunk = swizzled<Buffer::WIDTH>(first_row() + lane % 16, step % 4 * 2 + lane / 16);
      ldmatrix(math.q + 4 * step, pipeline.queries() + step / 4 * Buffer::PANEL_BYTES + chunk);
    }
    fence_operand(math.q);
  }

  __device__ Queries find_queries(const WorkTile& work) const {
    Queries queries;
    int at[2][AXES], leads[2][AXES];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      u32 row = work.first_row;
      bool own = true;
#pragma unroll
      for (int a = 0; a < AXES; ++a) {
        const int position = work.places[a].origin + (in_tile[r] >> 8 * a & 255);
        leads[r][a] = at[r][a] = work.places[a].nearest(position);
        own &= at[r][a] == position && work.places[a].first <= position;
        row += u32(at[r][a]) * work.row_steps[a];
      }
      queries.rows[r] = own ? int(row) : -1;
    }
    if ((p.axes[0].stride | p.axes[1].stride | p.axes[2].stride) > 1) {
#pragma unroll
      for (int i = 0; i < 2 * AXES; ++i) leads[i % 2][i / 2] = p.axes[i / 2].lead(at[i % 2][i / 2]);
    }
#pragma unroll
    for (int i = 0; i < 2 * AXES; ++i) {
      const int r = i % 2, a = i / 2;
      queries.seen[r][a] = p.axes[a].seen(work.places[a], at[r][a], leads[r][a]);
    }
    return queries;
  }

  __device__ Masks find_masks(const Queries& queries, const KvTile& kv) const {
    const int origin[AXES] = {kv.origin[0], kv.origin[1], kv.origin[2]};
    Masks masks{{}, kv.needs_mask != 0};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      masks.bits[r] =
          table.within(p.axes, queries.seen[r], origin) | kv.additional[threadIdx.x % 4];
    }
    return masks;
  }

  __device__ void write(Math& math, const Queries& queries) const {
    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = math.quad_sum(r);
      inverse[r] = __fdividef(1, total);
      if (results.has_lse && queries.rows[r] >= 0 && threadIdx.x % 4 == 0) {
        results.lse[queries.rows[r]] = (math.row_max[r] + __log2f(total)) * 0.69314718f;
      }
    }
    math.rescale_o(inverse);
    u32 rows[DIM / 4];
    pack_all<T>(math.acc_o, rows);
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
    float scale, int box_t, int box_h, int box_w, int work_tiles, int* counter,
    STEPS(q), STEPS(k), STEPS(v), int more_k_head, int more_v_head) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem p{{AXIS_OF(t), AXIS_OF(h), AXIS_OF(w)}, heads, heads_per_key, additional};
  const int warp = warp_index();
  for (int pipeline = 0; pipeline < PIPELINES; ++pipeline) shared.pipeline(pipeline).init(p);
  shared.masks.fill(p.axes, warp);
  fence_async_proxy();
  __syncthreads();

  if (warp / 4 == CONSUMERS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (const int pipeline = warp % PIPELINES; warp % 4 < PIPELINES && elect_one()) {
      const TileScheduler scheduler{counter, u32(work_tiles), gridDim.x * PIPELINES};
      Producer{p, shared.pipeline(pipeline), SOURCE_OF(q), SOURCE_OF(k), SOURCE_OF(v),
               Source{more_k, more_k_head}, Source{more_v, more_v_head}}
          .load_all(scheduler, blockIdx.x * PIPELINES + pipeline);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    const Results results{out, lse, has_lse != 0};
    const Pipeline pipeline = shared.pipeline(warp / 4 % PIPELINES);
    if (p.kv_tile_keys() == KEYS) {
      Consumer<KEYS>{p, results, pipeline, shared.masks, scale, warp}.attend_all();
    } else {
      Consumer<FEWER_KEYS>{p, results, pipeline, shared.masks, scale, warp}.attend_all();
    }
  }
}

}  // namespace neighborhood
