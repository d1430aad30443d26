// Lists at least the `wanted` largest logits of a row, and all that tie with them, in no order. A block per row.
//
// Each thread finds the largest of its own columns. At least `wanted` logits reach the wanted-th largest of those, and
// seldom many more, so all that reach it are listed.

struct shortlist_arguments {
    const float* logits;
    float* out;  // [row](ids, logits)[room]. The first entry fills the places left over. Its id is -1 for a failure
    Int width;
    Int among;  // later columns are no tokens
    Int wanted;
    Int room;
};

// An integer in the order of the floats, with -0 equal to 0.
INLINE unsigned key_of(float x) { return x < 0 ? ~(unsigned)__float_as_int(x) : __float_as_int(x) | 1u << 31; }

// It fails if more than `room` reach the bound, or if any is not finite.
KERNEL(shortlist, 1024) {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    await_inputs();
    const float* logits = a.logits + (Int)blockIdx.x * padded(a.width);
    float *ids = a.out + 2 * blockIdx.x * a.room, *values = ids + a.room;
    unsigned best = 0, bound = 0;
    int peak = 0;
#pragma unroll 8
    EACH(i, (int)a.width) {
        const unsigned key = i < a.among ? key_of(logits[i]) : 0;
        best = key > best ? key : best, peak = max(peak, magnitude(logits[i]));
    }
    for (unsigned bit = 1u << 31; bit; bit /= 2)
        bound |= __syncthreads_count(best >= (bound | bit)) >= a.wanted ? bit : 0;
    if (best >= bound) {
#pragma unroll 8
        EACH(i, (int)a.among) {
            if (key_of(logits[i]) < bound) continue;
            const int place = atomicAdd(&count, 1);
            if (place < a.room) ids[place] = i, values[place] = logits[i];
        }
    }
    const bool broken = __syncthreads_count(peak >= 0x7f800000);
    if (broken || count > a.room) {
        if (threadIdx.x == 0) ids[0] = -1;
    } else EACH(i, a.room) if (i >= count) ids[i] = ids[0], values[i] = values[0];
}
