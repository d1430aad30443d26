// Chooses each token's experts among EXPERTS, in GROUPS. A workgroup per token.
//
// A rank is the number of keys that come before one in a total order, so even NaN scores fill every slot once.

const SIZE = EXPERTS / GROUPS;
const EXCLUDED = i32(-0x80000000);
var<workgroup> shares: array<f32, EXPERTS>;
var<workgroup> keys: array<i32, EXPERTS + GROUPS>;  // of the experts, then of the groups

// Turns the bits of floats into integers of the same order, and those back.
fn ordered(bits: i32) -> i32 { return max(select(bits, bits ^ 0x7fffffff, bits < 0), EXCLUDED + 1); }

fn rank_of(i: u32, first: u32, count: u32) -> u32 {
    let own = keys[i];
    var rank = 0u;
    for (var other = first; other < first + count; other++) {
        let key = keys[other];
        rank += u32(key > own || (key == own && other < i));
    }
    return rank;
}

fn exclude_groups() {
    for (var group = thread; group < GROUPS; group += THREADS) {
        var sum = 0.0;
        for (var e = group * SIZE; e < (group + 1u) * SIZE; e++) {
            if (rank_of(e, group * SIZE, SIZE) < a.group_top) { sum += bitcast<f32>(ordered(keys[e])); }
        }
        keys[EXPERTS + group] = ordered(bitcast<i32>(sum));
    }
    workgroupBarrier();
    for (var e = thread; e < EXPERTS; e += THREADS) {
        if (rank_of(EXPERTS + e / SIZE, EXPERTS, GROUPS) >= a.groups_used) { keys[e] = EXCLUDED; }
    }
    workgroupBarrier();
}

fn route(block: vec3<u32>) {
    let scores = block.x * padded(EXPERTS);
    let slots = block.x * padded(a.used);
    var peak = load_scores(scores);
    for (var e = thread; e < EXPERTS; e += THREADS) { peak = max(peak, load_scores(scores + e)); }
    peak = workgroup_max(vec4(peak)).x;
    var total = 0.0;
    for (var e = thread; e < EXPERTS; e += THREADS) {
        let score = load_scores(scores + e);
        shares[e] = select(exp(score - peak), 1.0 / (1.0 + exp(-score)), a.sigmoid != 0u);
        total += shares[e];
    }
    total = select(workgroup_sum(vec4(total)).x, 1.0, a.sigmoid != 0u);
    for (var e = thread; e < EXPERTS; e += THREADS) {
        var key = shares[e];
        if (a.bias != 0u) { key = key / total + load_bias(e); }
        keys[e] = ordered(bitcast<i32>(key));
    }
    workgroupBarrier();
    if (GROUPS > 1u) { exclude_groups(); }

    var ranks: array<u32, (EXPERTS + THREADS - 1u) / THREADS>;
    var kept = 0.0;
    for (var e = thread; e < EXPERTS; e += THREADS) {
        ranks[e / THREADS] = rank_of(e, 0u, EXPERTS);
        if (ranks[e / THREADS] < a.used) { kept += shares[e]; }
    }
    total = select(total, workgroup_sum(vec4(kept)).x + 1e-20, a.normalize != 0u);
    for (var e = thread; e < EXPERTS; e += THREADS) {
        let rank = ranks[e / THREADS];
        if (rank >= a.used) { continue; }
        var weight = shares[e] / total;
        if (a.scales != 0u) { weight *= load_scales(e); }
        store_chosen(slots + rank, f32(e));
        store_weights(slots + rank, weight);
    }
}
