// Comparisons, for every compute type. A driver may assume there is no NaN, so that is tested apart.

fn ordered_$T(a: $T, b: $T) -> bool { return !(is_nan_$T(a) | is_nan_$T(b)); }
fn eq_$T(a: $T, b: $T) -> bool { return ordered_$T(a, b) & all(a == b); }
fn ne_$T(a: $T, b: $T) -> bool { return !eq_$T(a, b); }
fn lt_$T(a: $T, b: $T) -> bool { return ordered_$T(a, b) & less_$T(a, b); }
fn gt_$T(a: $T, b: $T) -> bool { return lt_$T(b, a); }
fn le_$T(a: $T, b: $T) -> bool { return ordered_$T(a, b) & !less_$T(b, a); }
fn ge_$T(a: $T, b: $T) -> bool { return le_$T(b, a); }

fn maximum_$T(a: $T, b: $T) -> $T { return select(a, b, lt_$T(a, b) | is_nan_$T(b)); }
fn minimum_$T(a: $T, b: $T) -> $T { return select(a, b, lt_$T(b, a) | is_nan_$T(b)); }
fn relu_$T(x: $T) -> $T { return select(x, $T(), lt_$T(x, $T())); }
fn sign_$T(x: $T) -> $T {
    return sub_$T($T_of_bool(lt_$T($T(), x)), $T_of_bool(lt_$T(x, $T())));
}
