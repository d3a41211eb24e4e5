// Arithmetic, for the compute types that WGSL has.

fn add_$T(a: $T, b: $T) -> $T { return a + b; }
fn sub_$T(a: $T, b: $T) -> $T { return a - b; }
fn mul_$T(a: $T, b: $T) -> $T { return a * b; }
fn abs_$T(x: $T) -> $T { return abs(x); }
fn less_$T(a: $T, b: $T) -> bool { return a < b; }
fn $T_of_bool(x: bool) -> $T { return $T(u32(x)); }
