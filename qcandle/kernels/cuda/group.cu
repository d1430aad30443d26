// Sorts the slots of a step by their expert, of EXPERTS, and cuts each expert's into tiles. A slot is one choice of one
// token. The order within an expert is left to chance, which changes no result.

struct group_arguments {
    const float* chosen;
    Tile* tiles;
    int* slots;
    Int used;  // slots in a row of `chosen`
    Int count;
    Int tile_size;
    Int room;  // for tiles. Those that are left over get a count of 0
};

// One block.
KERNEL(group, 1024) {
    __shared__ int counts[EXPERTS], places[EXPERTS];
    const int used = a.used, size = a.tile_size;
    const auto expert_of = [&](int slot) { return (int)a.chosen[slot / used * padded(used) + slot % used]; };
    EACH(expert, EXPERTS) counts[expert] = 0;
    await_inputs();
    EACH(tile, a.room) a.tiles[tile].count = 0;
    __syncthreads();
    EACH(slot, a.count) atomicAdd(counts + expert_of(slot), 1);
    __syncthreads();
    EACH(expert, EXPERTS) {
        int first = 0, tile = 0;
        for (int before = 0; before < expert; before++)
            first += counts[before], tile += (counts[before] + size - 1) / size;
        places[expert] = first;
        for (int done = 0; done < counts[expert]; done += size)
            a.tiles[tile++] = {expert, first + done, min(size, counts[expert] - done)};
    }
    __syncthreads();
    EACH(slot, a.count) a.slots[atomicAdd(places + expert_of(slot), 1)] = slot;
}
