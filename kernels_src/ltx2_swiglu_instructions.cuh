// The instructions that only the SwiGLU kernel needs. All operands are bf16.
#pragma once

#include "hopper_wgmma.cuh"

namespace swiglu {

using namespace hopper;

__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

#define SLOTS_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31" \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SLOTS_128 SLOTS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_64(i) BIND_16(i), BIND_16(i + 16), BIND_16(i + 32), BIND_16(i + 48)

// d = a b^T, or d += a b^T, for 128 rows of b and 16 elements of each row.
template <bool Add> __device__ inline void multiply_128(float (&d)[64], Operand a, Operand b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" SLOTS_64
               "}, %64, %65, %66, 1, 1, 0, 0;"
               : BIND_64(0)
               : "l"(a.bits()), "l"(b.bits()), "n"(int(Add)));
}

// d += a b^T, for a 16-column fragment a in registers and 256 rows of b.
__device__ inline void multiply_256(float (&d)[128], const u32* a, Operand b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" SLOTS_128
               "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 0;"
               : BIND_64(0), BIND_64(64)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()));
}

#undef SLOTS_64
#undef SLOTS_128
#undef BIND_4
#undef BIND_16
#undef BIND_64

}  // namespace swiglu
