//! 64 bits as two words, and the arithmetic of `i64` on them, which thus works on every adapter.

use cubecl::prelude::*;

/// An integer extended to 64 bits, an `f64`, or in `low` an `f32`. Half precision is held as `f32`.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Bits {
    pub low: u32,
    pub high: u32,
}

super::copied_by_value!(BitsExpand);

const SIGN: u32 = 1 << 31;

#[cube]
pub fn bits(low: u32, high: u32) -> Bits {
    Bits { low, high }
}

#[cube]
pub fn unsigned(word: u32) -> Bits {
    bits(word, 0u32)
}

#[cube]
pub fn truth(is_true: bool) -> Bits {
    unsigned(u32::cast_from(is_true))
}

/// `word` shifted right by less than 32, with its sign coming in. It goes through no `i32`: cubecl's
/// SPIR-V can lose the signedness of a value that is reinterpreted.
#[cube]
pub fn shift_signed(word: u32, count: u32) -> u32 {
    funnel_right(0 - (word >> 31), word, count)
}

#[cube]
pub fn choose(condition: bool, then: Bits, otherwise: Bits) -> Bits {
    bits(select(condition, then.low, otherwise.low), select(condition, then.high, otherwise.high))
}

#[cube]
pub fn is_negative(x: Bits) -> bool {
    x.high >= SIGN
}

#[cube]
pub fn is_zero(x: Bits) -> bool {
    (x.low | x.high) == 0
}

#[cube]
pub fn equal(a: Bits, b: Bits) -> bool {
    (a.low == b.low) & (a.high == b.high)
}

#[cube]
pub fn less_unsigned(a: Bits, b: Bits) -> bool {
    (a.high < b.high) | ((a.high == b.high) & (a.low < b.low))
}

#[cube]
pub fn less(a: Bits, b: Bits) -> bool {
    less_unsigned(bits(a.low, a.high ^ SIGN), bits(b.low, b.high ^ SIGN))
}

#[cube]
pub fn add(a: Bits, b: Bits) -> Bits {
    let low = a.low + b.low;
    bits(low, a.high + b.high + u32::cast_from(low < a.low))
}

#[cube]
pub fn sub(a: Bits, b: Bits) -> Bits {
    bits(a.low - b.low, a.high - b.high - u32::cast_from(a.low < b.low))
}

#[cube]
pub fn neg(x: Bits) -> Bits {
    sub(unsigned(0u32), x)
}

#[cube]
pub fn abs(x: Bits) -> Bits {
    choose(is_negative(x), neg(x), x)
}

/// The whole product of two words, from their halves.
#[cube]
pub fn mul_wide(a: u32, b: u32) -> Bits {
    let (a_low, a_high) = (a & 0xffff, a >> 16);
    let (b_low, b_high) = (b & 0xffff, b >> 16);
    let crossed = a_high * b_low;
    let middle = a_low * b_high + ((a_low * b_low) >> 16) + (crossed & 0xffff);
    bits(a * b, a_high * b_high + (crossed >> 16) + (middle >> 16))
}

#[cube]
pub fn mul(a: Bits, b: Bits) -> Bits {
    let product = mul_wide(a.low, b.low);
    bits(product.low, product.high + a.low * b.high + a.high * b.low)
}

/// The top word of `high` and `low` after a left shift by less than 32. The bits that cross go in
/// two shifts, since a driver may do anything for one by 32.
#[cube]
pub fn funnel_left(high: u32, low: u32, count: u32) -> u32 {
    (high << count) | ((low >> 1) >> (31 - count))
}

/// Their bottom word after such a shift to the right.
#[cube]
pub fn funnel_right(high: u32, low: u32, count: u32) -> u32 {
    (low >> count) | ((high << 1) << (31 - count))
}

/// A negative count is a huge one.
#[cube]
pub fn shift_left(x: Bits, count: Bits) -> Bits {
    let within = count.low & 31;
    let near = bits(x.low << within, funnel_left(x.high, x.low, within));
    let shifted = choose(count.low >= 32, bits(0u32, near.low), near);
    choose((count.high == 0) & (count.low < 64), shifted, unsigned(0u32))
}

#[cube]
pub fn shift_right(x: Bits, count: Bits) -> Bits {
    let within = count.low & 31;
    let fill = shift_signed(x.high, 31u32);
    let near = bits(funnel_right(x.high, x.low, within), shift_signed(x.high, within));
    let shifted = choose(count.low >= 32, bits(near.high, fill), near);
    choose((count.high == 0) & (count.low < 64), shifted, bits(fill, fill))
}

#[cube]
fn doubled(x: Bits, carry: u32) -> Bits {
    bits((x.low << 1) | carry, (x.high << 1) | (x.low >> 31))
}

/// A divisor of zero gives any number.
#[cube]
pub fn floor_divide(a: Bits, b: Bits) -> Bits {
    let divisor = abs(b);
    let mut quotient = abs(a);
    let mut rest = unsigned(0u32);
    if (quotient.high | divisor.high) == 0 {
        let word = max(divisor.low, 1u32);
        rest = unsigned(quotient.low % word);
        quotient = unsigned(quotient.low / word);
    } else {
        // The dividend's bits leave at the top as the quotient's come in at the bottom.
        for _ in 0..64u32 {
            let raised = doubled(rest, quotient.high >> 31);
            let fits = !less_unsigned(raised, divisor);
            rest = choose(fits, sub(raised, divisor), raised);
            quotient = doubled(quotient, u32::cast_from(fits));
        }
    }
    let below = sub(neg(quotient), truth(!is_zero(rest)));
    choose((a.high ^ b.high) < SIGN, quotient, below)
}

/// A negative power is rounded towards zero.
#[cube]
pub fn pow(base: Bits, exponent: Bits) -> Bits {
    let mut result = unsigned(1u32);
    let mut square = base;
    let mut left = abs(exponent);
    while !is_zero(left) {
        result = choose((left.low & 1) == 1, mul(result, square), result);
        square = mul(square, square);
        left = bits(funnel_right(left.high, left.low, 1u32), left.high >> 1);
    }
    choose(is_negative(exponent) & !equal(abs(base), unsigned(1u32)), unsigned(0u32), result)
}
