//! The WGSL through which a kernel reaches a tensor `x`.
//!
//! | name | is |
//! |---|---|
//! | `x_place(i)` | the offset of place `i` among the outer dimensions, in row-major order |
//! | `p.x_n0`, `p.x_s0`, … | the size and the stride of each inner dimension |
//! | `x_get(offset)`, `x_set(offset, value)` | an element, in its compute type |
//! | `x_at(i)` | `x_get(x_place(i))` |
//! | `x_four(offset, stride)` | four elements |

use tensor_ir::DType;

use super::compute_type;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    Read,
    /// Read by aligned vectors of four floats.
    ReadVectors,
    /// Read, from a buffer that may be the output's too.
    ReadShared,
    Write,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Operand {
    pub dtype: DType,
    pub access: Access,
    /// How many dimensions the outer ones have merged into.
    pub outer: usize,
    pub inner: usize,
}

impl Operand {
    pub fn is_read_only(&self) -> bool {
        matches!(self.access, Access::Read | Access::ReadVectors)
    }

    /// Its declarations. It adds its parameters to `fields`: the offset, then sizes with strides.
    pub fn source(&self, x: &str, binding: u32, fields: &mut Vec<String>) -> String {
        fields.push(format!("{x}_offset"));
        fields.extend(
            (0..self.outer).flat_map(|dim| [format!("{x}_size{dim}"), format!("{x}_stride{dim}")]),
        );
        fields
            .extend((0..self.inner).flat_map(|dim| [format!("{x}_n{dim}"), format!("{x}_s{dim}")]));
        let step =
            |dim| format!("at += i % p.{x}_size{dim} * p.{x}_stride{dim}; i /= p.{x}_size{dim}; ");
        let steps = String::from_iter((1..self.outer).rev().map(step));

        let (ty, mode) =
            (compute_type(self.dtype), if self.is_read_only() { "read" } else { "read_write" });
        let (element, get, set, four) = self.accessors(x);
        let four = four.unwrap_or_else(|| format!("vec4({x}_get(at), {x}_get(at + stride), {x}_get(at + 2u * stride), {x}_get(at + 3u * stride))"));
        let mut text = format!(
            "@group(0) @binding({binding}) var<storage, {mode}> {x}: array<{element}>;
            fn {x}_place(place: u32) -> u32 {{ var i = place; var at = p.{x}_offset; {steps} return at + i * p.{x}_stride0; }}
            fn {x}_get(at: u32) -> {ty} {{ return {get}; }}
            fn {x}_at(place: u32) -> {ty} {{ return {x}_get({x}_place(place)); }}\n"
        );
        if self.access == Access::Write {
            text += &format!("fn {x}_set(at: u32, value: {ty}) {{ {set} }}\n");
        } else if self.dtype.is_float() {
            text +=
                &format!("fn {x}_four(at: u32, stride: u32) -> vec4<{ty}> {{ return {four}; }}\n");
        }
        text
    }

    /// The buffer's element type, how to get and to set one element, and how to get a vector.
    fn accessors(&self, x: &str) -> (&'static str, String, String, Option<String>) {
        let (dtype, size) = (self.dtype, self.dtype.size());
        if self.access == Access::ReadVectors {
            let (element, four) = match size {
                4 => ("vec4<f32>", format!("{x}[at / 4u]")),
                _ => ("vec2<u32>", format!("unpack_four_{dtype}({x}[at / 4u])")),
            };
            return (element, format!("{x}_four(at, 1u)[at % 4u]"), String::new(), Some(four));
        } else if size >= 4 {
            return (compute_type(dtype), format!("{x}[at]"), format!("{x}[at] = value;"), None);
        }
        // Narrow elements share a word, into which several threads may write at once.
        let (word, shift, mask) = (
            format!("{x}[at / {}u]", 4 / size),
            format!("(at * {}u % 32u)", 8 * size),
            (1 << (8 * size)) - 1,
        );
        let (pack, unpack) = match dtype {
            DType::U8 | DType::Bool => Default::default(),
            _ => (format!("pack_{dtype}"), format!("unpack_{dtype}")),
        };
        let set = format!(
            "atomicAnd(&{word}, ~({mask}u << {shift})); atomicOr(&{word}, ({pack}(value) & {mask}u) << {shift});"
        );
        let (element, word) = if self.access == Access::Write {
            ("atomic<u32>", format!("atomicLoad(&{word})"))
        } else {
            ("u32", word)
        };
        (element, format!("{unpack}(({word} >> {shift}) & {mask}u)"), set, None)
    }
}
