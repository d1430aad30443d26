// Attention over a paged cache, for keys of up to LARGEST_KEY dimensions, with an online softmax. Q8 chooses its type.
//
//     a page   [KV head](keys, values)[chunk of 8 dimensions][position]
//              In Q8 a chunk is two words, [2][position], and a word with two scales follows for every 64 dimensions
//
// A workgroup serves up to four query heads of one KV head, as the components of a vector, and takes THREADS positions
// at a time. For the scores a thread has a position, and for the values a chunk and some of the positions. A long
// context is split among workgroups, and `merge` joins their results.
//
// A value starts at `first_value` among the dimensions of all the chunks. In a latent cache it is the end of its key.

alias State = {{ "u32" if Q8 else "vec4<u32>" }};
const STATE_BYTES = {{ 4 if Q8 else 16 }}u;
const EMPTY = -1e30;

alias Chunk = mat2x4<f32>;

struct Token {
    row: u32,
    entry: u32,  // in the table
    position: u32,
}

fn token_of(row: u32) -> Token {
    var entry = row * a.table_stride;
    if (a.selected != 0u) { entry = load_table(entry + OUTPUT_ROW_AT) * a.table_stride; }
    return Token(row, entry, load_table(entry + POSITION_AT));
}

# if kernel != "merge"
// A position's slot, and its first element there.
fn locate(token: Token, position: u32, kv_head: u32) -> vec2<u32> {
    let slot = load_table(load_table(token.entry + a.pages_column) / 8u + position / PAGE);
    return vec2(slot, kv_head * (a.slot_bytes / STATE_BYTES / a.kv_heads) + position % PAGE);
}

// Dimension `i` of a head of q or k, after RoPE.
#   for name in ("q", "k")
fn rotated_{{ name }}(token: Token, head: u32, i: u32) -> f32 {
    if (i >= a.key_size) { return 0.0; }
    let x = load_{{ name }}(head + i);
    if (i >= 2u * a.pairs) { return x; }
    let other = select((i + a.pairs) % (2u * a.pairs), i ^ 1u, a.interleaved != 0u);
    let turn = rotation(token, select(i % a.pairs, i / 2u, a.interleaved != 0u));
    return x * turn.x + load_{{ name }}(head + other) * select(turn.y, -turn.y, i < other);
}
#   endfor

// WGSL's sine and cosine are accurate only up to pi, so whole turns are taken off first (Cody and Waite's reduction).
fn rotation(token: Token, pair: u32) -> vec2<f32> {
    var axis = 0u;
    if (a.axes != 0u) { axis = u32(load_axes(pair)); }
    let angle = f32(i32(load_table(token.entry + TIME_AT + axis))) * load_frequencies(pair);
    let turns = round(angle * 0.15915494309189535);
    let rest = fma(turns, -0.0019353071795864769, fma(turns, -6.28125, angle));
    return vec2(cos(rest), sin(rest)) * a.magnitude;
}

// Packing may truncate, so this rounds to nearest first. Overflow becomes NaN, which reaches the logits.
fn pack_halves(x: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(x);
    let rounded = (bits + 0xfffu + ((bits >> vec2(13u)) & vec2(1u))) & vec2(0xffffe000u);
    let overflow = select(vec2(0u), vec2(0x7e00u, 0x7e000000u), (bits & vec2(0x7fffffffu)) >= vec2(0x477ff000u));
    return pack2x16float(bitcast<vec2<f32>>(rounded)) | overflow.x | overflow.y;
}

#   if Q8
var<workgroup> peaks: array<u32, THREADS>;  // of chunks. Compared as integers, NaN is the largest, so it is not lost

fn step_of(chunk: u32) -> f32 {
    let first = chunk / 4u * 4u;
    return bitcast<f32>(max(max(peaks[first], peaks[first + 1u]), max(peaks[first + 2u], peaks[first + 3u]))) / 127.0;
}

fn scales_at(chunk: u32) -> u32 { return (2u * a.chunks + chunk / 8u) * PAGE; }

fn read_chunk(place: vec2<u32>, chunk: u32) -> Chunk {
    let at = place.y + 2u * chunk * PAGE;
    let step = unpack2x16float(load_layer(place.x, place.y + scales_at(chunk)))[chunk / 4u % 2u];
    let words = vec2(load_layer(place.x, at), load_layer(place.x, at + PAGE));
    return Chunk(vec4<f32>(unpack4xI8(words.x)), vec4<f32>(unpack4xI8(words.y))) * step;
}

fn write_chunk(place: vec2<u32>, chunk: u32, x: Chunk) {
    let magnitudes = max(bitcast<vec4<u32>>(x[0]) & vec4(0x7fffffffu), bitcast<vec4<u32>>(x[1]) & vec4(0x7fffffffu));
    workgroupBarrier();
    peaks[thread] = max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
    workgroupBarrier();
    if (chunk >= a.chunks) { return; }
    let step = max(step_of(thread), 1e-30);
    let at = place.y + 2u * chunk * PAGE;
    store_layer(place.x, at, pack4xI8(vec4<i32>(round(x[0] / step))));
    store_layer(place.x, at + PAGE, pack4xI8(vec4<i32>(round(x[1] / step))));
    if (chunk % 8u == 0u) {
        store_layer(place.x, place.y + scales_at(chunk), pack_halves(vec2(step_of(thread), step_of(thread + 4u))));
    }
}
#   else
fn read_chunk(place: vec2<u32>, chunk: u32) -> Chunk {
    let w = load_layer(place.x, place.y + chunk * PAGE);
    return Chunk(vec4(unpack2x16float(w.x), unpack2x16float(w.y)), vec4(unpack2x16float(w.z), unpack2x16float(w.w)));
}

fn write_chunk(place: vec2<u32>, chunk: u32, x: Chunk) {
    let words = vec4(pack_halves(x[0].xy), pack_halves(x[0].zw), pack_halves(x[1].xy), pack_halves(x[1].zw));
    if (chunk < a.chunks) { store_layer(place.x, place.y + chunk * PAGE, words); }
}
#   endif

fn append_token(token: Token, kv_head: u32) {
    let key = token.row * padded(a.kv_heads * a.key_size) + kv_head * a.key_size;
    let value = token.row * padded(a.kv_heads * a.size) + kv_head * a.size;
    for (var first = 0u; first < a.chunks; first += THREADS) {
        let chunk = first + thread;
        var x = array<f32, 8>();
        for (var i = 0u; i < 8u && chunk < a.chunks; i++) {
            let dimension = 8u * chunk + i;
            if (chunk < a.key_chunks) { x[i] = rotated_k(token, key, dimension); }
            else if (dimension - a.first_value < a.size) { x[i] = load_v(value + dimension - a.first_value); }
        }
        let place = locate(token, token.position, kv_head);
        write_chunk(place, chunk, Chunk(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]));
    }
}
# endif

// A split's sums, then its peak and its total.
fn partial_size() -> u32 { return a.size + 2u; }

// What a head's attention sink adds to the total, on the scale of `peak`.
fn sink(head: u32, peak: f32) -> f32 {
    if (a.sinks == 0u) { return 0.0; }
    return exp(load_sinks(head) - peak);
}

# if kernel == "append"
// The grid is (tokens, KV heads).
fn append(block: vec3<u32>) { append_token(token_of(block.x), block.y); }

# elif kernel == "attend"
var<workgroup> queries: array<vec4<f32>, LARGEST_KEY>;  // [dimension][head]
var<workgroup> weights: array<vec4<f32>, THREADS>;      // [position][head]
var<workgroup> places: array<vec2<u32>, THREADS>;

fn score(token: Token, heads: vec4<u32>, position: u32, place: vec2<u32>) -> vec4<f32> {
    var scores = vec4(0.0);
    for (var chunk = 0u; 8u * chunk < a.key_size; chunk++) {
        let key = read_chunk(place, chunk);
#   for i in range(8)
        scores += queries[8u * chunk + {{ i }}u] * key[{{ i // 4 }}][{{ i % 4 }}];
#   endfor
    }
    if (a.cap != 0.0) { scores = a.cap * tanh(clamp(scores / a.cap, vec4(-15.0), vec4(15.0))); }  // tanh may overflow
    if (a.bias != 0u) {
        let reach = i32(a.bias_reach);
        let at = heads * a.bias_stride + u32(reach + clamp(i32(position) - i32(token.position), -reach, reach));
        scores += vec4(load_bias(at.x), load_bias(at.y), load_bias(at.z), load_bias(at.w));
    }
    return scores;
}

// The grid is (fours of the query heads of each KV head, tokens, splits).
fn attend(block: vec3<u32>) {
    let token = token_of(block.y);
    let fours = a.grid_x / a.kv_heads;
    let kv_head = block.x / fours;
    let first_head = kv_head * a.group + block.x % fours * 4u;
    let last_head = min(first_head + 3u, (kv_head + 1u) * a.group - 1u);
    let heads = min(first_head + vec4(0u, 1u, 2u, 3u), vec4(last_head));

    let last_seen = select(POSITION_AT, HORIZON_AT, a.lookahead != 0u);
    let all_seen = select(SPAN_END_AT, ENCODED_AT, a.fixed != 0u);
    let end = load_table(token.entry + select(all_seen, last_seen, a.causal != 0u)) + a.causal;
    let oldest = max(token.position + 1u, a.window) - a.window;
    let share = (end - oldest + THREADS * a.splits - 1u) / (THREADS * a.splits) * THREADS;
    let start = oldest + block.z * share;
    let stop = min(end, start + share);

    // Workgroups that share the KV head all write the same bytes.
    if (a.appends != 0u && start < end && stop == end) { append_token(token, kv_head); }
    for (var i = thread; i < 8u * ((a.key_size + 7u) / 8u); i += THREADS) {
        var query = vec4(0.0);
        for (var head = first_head; head <= last_head; head++) {
            let own = token.row * padded(a.kv_heads * a.group * a.key_size) + head * a.key_size;
            query[head - first_head] = rotated_q(token, own, i) * a.scale;
        }
        queries[i] = query;
    }
    storageBarrier();
    workgroupBarrier();

    let value_chunks = (a.first_value % 8u + a.size + 7u) / 8u;
    let phases = THREADS / value_chunks;
    let chunk = thread / phases;
    var peak = vec4(EMPTY);
    var total = vec4(0.0);  // of this thread's positions
    var sums = array<vec4<f32>, 8>();
    for (var first = start; first < stop; first += THREADS) {
        let count = min(stop - first, THREADS);
        var scores = vec4(EMPTY);
        var place = vec2(0u);
        if (thread < count) {
            place = locate(token, first + thread, kv_head);
            scores = score(token, heads, first + thread, place);
        }
        let higher = max(peak, workgroup_max(scores));
        let fade = exp(peak - higher);
        let weight = select(vec4(0.0), exp(scores - higher), thread < count);
        peak = higher;
        total = total * fade + weight;
        weights[thread] = weight;
        places[thread] = place;
        workgroupBarrier();
#   for i in range(8)
        sums[{{ i }}] *= fade;
#   endfor
        for (var at = thread % phases; at < count && chunk < value_chunks; at += phases) {
            let value = read_chunk(places[at], a.first_value / 8u + chunk);
            let factor = weights[at];
#   for i in range(8)
            sums[{{ i }}] += factor * value[{{ i // 4 }}][{{ i % 4 }}];
#   endfor
        }
    }

    total = workgroup_sum(total);
    var finished = sums;  // a copy, so that indexing by a variable does not keep `sums` out of registers
    for (var i = 0u; i < 8u; i++) {
        weights[thread] = finished[i];
        workgroupBarrier();
        let dimension = 8u * thread + i - a.first_value % 8u;
        if (dimension < a.size) {
            var sum = vec4(0.0);
            for (var phase = 0u; phase < phases; phase++) { sum += weights[thread * phases + phase]; }
            for (var head = first_head; head <= last_head; head++) {
                let h = head - first_head;
                if (a.splits == 1u) {
                    let out = token.row * padded(a.kv_heads * a.group * a.size) + head * a.size + dimension;
                    store_out(out, sum[h] / (total[h] + sink(head, peak[h])));
                } else {
                    let partial = ((token.row * a.kv_heads * a.group + head) * a.splits + block.z) * partial_size();
                    store_partials(partial + dimension, sum[h]);
                    if (dimension == 0u) {
                        store_partials(partial + a.size, peak[h]);
                        store_partials(partial + a.size + 1u, total[h]);
                    }
                }
            }
        }
        workgroupBarrier();
    }
}

# else
// The grid is (query heads, tokens).
fn merge(block: vec3<u32>) {
    let first = (block.y * a.grid_x + block.x) * a.splits * partial_size();
    let stop = first + a.splits * partial_size();
    var peak: f32 = EMPTY;
    for (var at = first; at < stop; at += partial_size()) { peak = max(peak, load_partials(at + a.size)); }
    for (var i = thread; i < a.size; i += THREADS) {
        var sum = 0.0;
        var total = sink(block.x, peak);
        for (var at = first; at < stop; at += partial_size()) {
            let factor = exp(load_partials(at + a.size) - peak);
            sum += factor * load_partials(at + i);
            total += factor * load_partials(at + a.size + 1u);
        }
        store_out(block.y * padded(a.grid_x * a.size) + block.x * a.size + i, sum / total);
    }
}
# endif
