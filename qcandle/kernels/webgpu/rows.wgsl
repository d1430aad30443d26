// Kernels on rows of floats, a workgroup per row: norms, copies, and what surrounds the experts' products.

# if kernel == "normalize"
// The grid is (rows, runs within a row).
fn normalize(block: vec3<u32>) {
    let start = block.x * padded(a.width) + block.y * a.run;
    var mean = 0.0;
    if (a.center != 0u) {
        for (var i = thread; i < a.run; i += THREADS) { mean += load_x(start + i); }
        mean = workgroup_sum(vec4(mean)).x / f32(a.run);
    }
    var squares = 0.0;
    for (var i = thread; i < a.run; i += THREADS) {
        let centered = load_x(start + i) - mean;
        squares += centered * centered;
    }
    let factor = inverse_rms(workgroup_sum(vec4(squares)).x, a.run, a.eps);
    for (var i = thread; i < a.run; i += THREADS) {
        var y = (load_x(start + i) - mean) * factor * load_weight(i);
        if (a.bias != 0u) { y += load_bias(i); }
        store_out(start + i, y);
    }
}

# elif kernel == "slice"
fn slice(block: vec3<u32>) {
    let kept = a.width / a.period * a.count;
    for (var i = thread; i < kept; i += THREADS) {
        let column = a.start + i / a.count * a.period + i % a.count;
        store_out(block.x * padded(kept) + i, load_x(block.x * padded(a.width) + column));
    }
}

# elif kernel == "concatenate"
// Each head has `first` values of `a`, and `second` of `b`.
fn concatenate(block: vec3<u32>) {
    let size = a.first + a.second;
    for (var i = thread; i < a.heads * size; i += THREADS) {
        let place = block.x * padded(a.heads * size) + i;
        if (i % size < a.first) {
            store_out(place, load_a(block.x * padded(a.heads * a.first) + i / size * a.first + i % size));
        } else {
            store_out(place, load_b(block.x * padded(a.heads * a.second) + i / size * a.second + i % size - a.first));
        }
    }
}

# elif kernel == "regroup"
// Between a row for each token and rows [head][token]. The grid is (tokens, heads).
fn regroup(block: vec3<u32>) {
    let joined = block.x * padded(a.grid_y * a.size) + block.y * a.size;
    let own = (block.y * a.grid_x + block.x) * padded(a.size);
    for (var i = thread; i < a.size; i += THREADS) {
        if (a.joins != 0u) { store_by_token(joined + i, load_by_head(own + i)); }
        else { store_by_head(own + i, load_by_token(joined + i)); }
    }
}

# elif kernel == "select_rows"
fn select_rows(block: vec3<u32>) {
    let row = load_table(block.x * a.table_stride + OUTPUT_ROW_AT);
    for (var i = thread; i < a.width; i += THREADS) {
        store_out(block.x * padded(a.width) + i, load_x(row * padded(a.width) + i));
    }
}

# elif kernel == "group_slots"
// A workgroup per expert writes a row of `tokens + 1`: how many slots have chosen it, and which, in any order.
var<workgroup> found: atomic<u32>;

fn group_slots(block: vec3<u32>) {
    let list = block.x * (a.tokens + 1u);
    if (thread == 0u) { atomicStore(&found, 0u); }  // some drivers do not zero it, though they should
    workgroupBarrier();
    for (var slot = thread; slot < a.tokens * a.used; slot += THREADS) {
        if (u32(load_chosen(slot / a.used * padded(a.used) + slot % a.used)) == block.x) {
            store_slots(list + 1u + atomicAdd(&found, 1u), f32(slot));
        }
    }
    workgroupBarrier();
    if (thread == 0u) { store_slots(list, f32(atomicLoad(&found))); }
}

# elif kernel == "mix_experts"
fn mix_experts(block: vec3<u32>) {
    for (var i = thread; i < a.width; i += THREADS) {
        var total = 0.0;
        for (var rank = 0u; rank < a.used; rank++) {
            let weight = load_weights(block.x * padded(a.used) + rank);
            total += weight * load_x((block.x * a.used + rank) * padded(a.width) + i);
        }
        store_out(block.x * padded(a.width) + i, total);
    }
}
# endif
