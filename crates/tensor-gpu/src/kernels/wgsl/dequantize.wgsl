fn run(id: u32) {
    let values = eight_of_$FORMAT(w_place(id / 4u * BYTES), id % 4u);
    for (var i = 0u; i < 8u; i++) {
        out_set(id / 4u * 32u + id % 4u * 4u + i / 4u * 16u + i % 4u, values[i / 4u][i % 4u]);
    }
}
