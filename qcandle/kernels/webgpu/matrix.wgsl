# import "slab.wgsl" as slab
{{ slab.helpers() }}
{{ slab.expand("weights", formats[0]) }}

var<workgroup> expanded: array<Run, SLAB / 32u>;

// A workgroup per (token, slab), and a thread per column. `weights` holds the rows from `first` on.
fn embed(block: vec3<u32>) {
    let row = load_indices(block.x * a.index_stride) - a.first;
    if (row >= a.rows) { return; }  // the host or another dispatch writes this one
    let slab = row / STRIP * a.grid_y + block.y;
    if (thread < SLAB / 32u) { expanded[thread] = expand_weights(slab, row % STRIP, thread); }
    workgroupBarrier();
    let value = expanded[thread / 32u][thread / 4u % 8u][thread % 4u];
    store_out((block.x * a.grid_y + block.y) * SLAB + thread, value * a.scale);
}
