// Hopper's copy engine (TMA), and clusters of blocks that can read each other's shared memory.

#include "instructions.cuh"

struct __align__(64) TensorMap { char opaque[128]; };  // `tensor_map` in nvrtc.py makes one

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Arrives, and keeps the barrier's round open until `copy_box` has written this many bytes.
INLINE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Copies a box of the matrix to a panel in the background. What lies outside the matrix becomes zeros.
INLINE void copy_box(u32 to, const TensorMap& map, int row, int column, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy) : "memory");
}

// As __syncthreads, for all blocks of the cluster.
INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;" ::: "memory");
}

// Keeps this block's shared memory until the others have read it. It does not wait for writes.
INLINE void outlast_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Reads the shared memory of the cluster's block with this rank.
INLINE float4 load_from_block(u32 from, int rank) {
  float4 x;
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; "
               "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "r"(from), "r"(rank) : "memory");
  return x;
}
