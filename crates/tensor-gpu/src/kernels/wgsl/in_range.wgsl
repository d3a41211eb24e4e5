fn run(id: u32) {
    let value = long_of_$T(x_at(id));
    let is_inside = !less_long(value, start()) && less_long(value, end());
    if !is_inside { fault(p.flag, value); }
    out_set(id, select(start(), value, is_inside));
}
