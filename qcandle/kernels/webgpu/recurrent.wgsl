// Causal convolution with SIZE taps, linear attention with keys of SIZE, and a decaying average. BY_KEY, REMOVAL,
// DELAYED and BONUS switch on those parts of ops.LinearAttention.
//
// The grid's y is the tokens. The workgroups of a span's first token scan the whole span with the state in registers,
// and the others leave at once. A state is stored only where the next token would not write over it.

alias State = f32;
const STATE_BYTES = 4u;

fn entry(row: u32, column: u32) -> u32 { return load_table(row * a.table_stride + column); }

// The row after the last that this one's workgroups scan.
fn stop_of(row: u32) -> u32 {
    let start = entry(row, SPAN_START_AT);
    return select(row, row + entry(row, SPAN_END_AT) - start, entry(row, POSITION_AT) == start);
}

fn initial(slot: u32, i: u32) -> f32 {
    if (slot == 0u) { return 0.0; }
    return load_layer(slot, i);
}

// The slot for the state after a row, or 0.
fn slot_after(row: u32, stop: u32) -> u32 {
    let slot = entry(row, TARGET_AT);
    return select(0u, slot, row + 1u == stop || entry(row + 1u, TARGET_AT) != slot);
}

# if kernel == "convolution"
// The grid is (runs of 256 channels, tokens). The state is [tap][channel].
fn convolution(block: vec3<u32>) {
    let channel = block.x * THREADS + thread;
    let stride = (a.channels + 31u) / 32u * 32u;
    let stop = stop_of(block.y);
    if (channel >= a.channels || stop == block.y) { return; }
    var inputs: array<f32, SIZE>;
#   for tap in range(1, SIZE)
    inputs[{{ tap }}] = initial(entry(block.y, SOURCE_AT), {{ tap - 1 }}u * stride + channel);
#   endfor
    for (var row = block.y; row < stop; row++) {
        let place = row * padded(a.channels) + channel;
        var total = 0.0;
#   for tap in range(SIZE)
        inputs[{{ tap }}] = {{ "load_x(place)" if loop.last else "inputs[%d]" % (tap + 1) }};
        total += inputs[{{ tap }}] * load_weight({{ tap }}u * stride + channel);
#   endfor
        store_out(place, total);
        let slot = slot_after(row, stop);
        if (slot == 0u) { continue; }
#   for tap in range(1, SIZE)
        store_layer(slot, {{ tap - 1 }}u * stride + channel, inputs[{{ tap }}]);
#   endfor
    }
}

# elif kernel == "decaying_average"
// The state is the sum of the weighted values, that of the weights, and the log of the unit that both are in.
fn joined(state: vec3<f32>, fall: f32, k: f32, v: f32) -> vec3<f32> {
    let before = select(state.z - fall, -1e38, state.y == 0.0);
    let peak = max(before, k);
    return vec3(exp(before - peak) * state.xy + exp(k - peak) * vec2(v, 1.0), peak);
}

// The grid is that of the convolution.
fn decaying_average(block: vec3<u32>) {
    let channel = block.x * THREADS + thread;
    let own = channel + vec3(0u, 1u, 2u) * ((a.channels + 31u) / 32u * 32u);
    let stop = stop_of(block.y);
    if (channel >= a.channels || stop == block.y) { return; }
    let source = entry(block.y, SOURCE_AT);
    var state = vec3(initial(source, own.x), initial(source, own.y), initial(source, own.z));
    for (var row = block.y; row < stop; row++) {
        let place = row * padded(a.channels) + channel;
        let now = joined(state, 0.0, load_k(place) + load_bonus(channel), load_v(place));
        store_out(place, now.x / now.y);
        state = joined(state, load_decay(channel), load_k(place), load_v(place));
        let slot = slot_after(row, stop);
        if (slot == 0u) { continue; }
        for (var i = 0u; i < 3u; i++) { store_layer(slot, own[i], state[i]); }
    }
}

# else
#   set quads = range((SIZE + 31) // 32)
var<workgroup> parts: array<vec2<f32>, THREADS>;

// The sums over the eight threads that share a column.
fn column_sums(x: vec2<f32>) -> vec2<f32> {
    workgroupBarrier();
    parts[thread] = x;
    workgroupBarrier();
    var total = vec2(0.0);
    for (var i = thread % 32u; i < THREADS; i += 32u) { total += parts[i]; }
    return total;
}

// Four rows of this thread's column, from row `first`. The state is [stripe][row][column].
fn load_rows(slot: u32, stripe: u32, first: u32) -> vec4<f32> {
    var rows = vec4(0.0);
    for (var i = first; i < min(first + 4u, SIZE); i++) {
        rows[i - first] = initial(slot, (stripe * SIZE + i) * 32u + thread % 32u);
    }
    return rows;
}

fn store_rows(slot: u32, stripe: u32, first: u32, rows: vec4<f32>) {
    for (var i = first; i < min(first + 4u, SIZE); i++) {
        store_layer(slot, (stripe * SIZE + i) * 32u + thread % 32u, rows[i - first]);
    }
}

// The grid is (stripes of all the heads, tokens). A thread has a column of the stripe, and four rows of every 32.
fn linear_attention(block: vec3<u32>) {
    let stop = stop_of(block.y);
    if (stop == block.y) { return; }
    let stripes = a.grid_x / a.heads;
    let head = block.x / stripes;
    let column = block.x % stripes * 32u + thread % 32u;
    let key_head = select(head / (a.heads / a.key_heads), head % a.key_heads, a.tiled != 0u);
#   for i in quads
    let first{{ i }} = {{ 32 * i }}u + thread / 32u * 4u;
    var state{{ i }} = load_rows(entry(block.y, SOURCE_AT), block.x, first{{ i }});
#   endfor
    for (var row = block.y; row < stop; row++) {
        let keys = row * padded(a.key_heads * SIZE) + key_head * SIZE;
        let place = row * padded(a.heads * a.value_size) + head * a.value_size + column;
        let gate = row * padded(a.heads) + head;
        let decay = row * a.decay_stride + head * {{ "SIZE" if BY_KEY else "1u" }};
        var recalled = vec2(0.0);  // of the old state: by k after its decay, and by the removal's a
        var result = vec2(0.0);  // the output and the bonus
#   for i in quads
        let q{{ i }} = quad_q(keys, first{{ i }}, SIZE);
        let k{{ i }} = quad_k(keys, first{{ i }}, SIZE);
#     if BONUS
        result.y += dot(q{{ i }} * k{{ i }}, quad_bonus(key_head * SIZE, first{{ i }}, SIZE));
#     endif
#     if REMOVAL
        recalled.y += dot(quad_removal_a(keys, first{{ i }}, SIZE), state{{ i }});
#     endif
#     if DELAYED
        result.x += dot(q{{ i }}, state{{ i }});
#     endif
        state{{ i }} *= {{ "quad_decay(decay, first%d, SIZE)" % i if BY_KEY else "load_decay(decay)" }};
        recalled.x += dot(k{{ i }}, state{{ i }});
#   endfor
        if (REMOVAL != 0u || a.beta != 0u) { recalled = column_sums(recalled); }
        var value = select(0.0, load_v(place), column < a.value_size);
        if (a.beta != 0u) { value = (value - recalled.x) * load_beta(gate); }
        let slot = slot_after(row, stop);
#   for i in quads
        state{{ i }} += k{{ i }} * value;
#     if REMOVAL
        state{{ i }} -= quad_removal_b(keys, first{{ i }}, SIZE) * recalled.y;
#     endif
#     if not DELAYED
        result.x += dot(q{{ i }}, state{{ i }});
#     endif
        if (slot != 0u) { store_rows(slot, block.x, first{{ i }}, state{{ i }}); }
#   endfor
        result = column_sums(result);
        if (thread < 32u && column < a.value_size) { store_out(place, result.x); }
        if (BONUS != 0u && thread == 0u && column == 0u) { store_bonuses(gate, result.y); }
    }
}
# endif
