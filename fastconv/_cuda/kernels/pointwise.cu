// Takes an array of any strides through post-ops, into a dense one. A thread makes one element at a time.
#include "post.cuh"

// Along the five axes, the last of which is the fastest in y. The steps of x are in elements.
struct Walk { int64 size[5], x_step[5]; };

extern "C" __global__ void __launch_bounds__(THREADS)
pointwise(const X_TYPE* x, Y_TYPE* y, const Walk walk, const Steps steps, const int64 elements,
          const int64 all_threads) {
    for (int64 i = int64(blockIdx.x) * THREADS + threadIdx.x; i < elements; i += all_threads) {
        offset index[5];
        int64 from = 0;
        count rest = count(i);
        UNROLLED for (int axis = 4; axis >= 0; axis--) {
            index[axis] = offset(rest % count(walk.size[axis]));
            rest /= count(walk.size[axis]);
            from += index[axis] * walk.x_step[axis];
        }
        const Place place = {index[0], index[1], index[2], index[3], index[4]};
        y[i] = narrow<Y_TYPE>(post_ops(widen<REAL>(x[from]), steps, place));
    }
}
