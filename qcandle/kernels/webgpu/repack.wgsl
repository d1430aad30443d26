// Turns a file's rows into slabs, by the list of terms that formats.py makes. The grid is (strips, slabs).

fn unaligned(byte: u32) -> u32 {
    let shift = 8u * (byte % 4u);
    return (load_file(byte / 4u) >> shift) | ((load_file(byte / 4u + 1u) << 1u) << (31u - shift));
}

fn repack(block: vec3<u32>) {
    let lane = thread % STRIP;
    let row = block.x * STRIP + lane;
    let slab = (block.x * a.grid_y + block.y) * a.words * STRIP;
    if (row >= a.rows) { return; }
    for (var word = thread / STRIP; word < a.words; word += THREADS / STRIP) {
        var bits = 0u;
        let stop = load_terms(word + 1u);
        for (var term = load_terms(word); term < stop; term += 3u) {
            let byte = block.y * a.slab_bytes + load_terms(term);
            if (byte >= a.row_bytes) { break; }
            let shift = bitcast<i32>(load_terms(term + 1u));
            let loaded = unaligned(row * a.row_bytes + byte);
            bits |= ((loaded << u32(max(shift, 0))) >> u32(max(-shift, 0))) & load_terms(term + 2u);
        }
        let in_vector = (word / 4u * STRIP + lane) * 4u + word % 4u;
        store_packed(slab + select(word * STRIP + lane, in_vector, word < a.vector_words), bits);
    }
}
