// Bitwise logic, for every integer compute type.

fn bitwise_and_$T(a: $T, b: $T) -> $T { return a & b; }
fn bitwise_or_$T(a: $T, b: $T) -> $T { return a | b; }
fn bitwise_xor_$T(a: $T, b: $T) -> $T { return a ^ b; }
