//! Puts a kernel's WGSL together from its body, its declarations and the library of functions.
//!
//! A body defines `fn run(id: u32)`, which each thread calls with its number. It is WGSL with
//! three additions:
//!
//! - `$NAME` stands for a word that the launch gives. `$T` is the type that it computes in.
//! - A line that starts with `?name` is kept only if the launch declares `name`.
//! - A line with `$R` is repeated with 0, 1 and so on in its place, `ROWS` times; and one with
//!   `$C`, `SPANS` times.

pub mod names;
mod operand;

use std::borrow::Cow;

pub use operand::{Access, Operand};
use tensor_ir::DType;

pub type Name = Cow<'static, str>;

/// What a launch declares for its body, under a name.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Declaration {
    /// A tensor.
    Operand(Operand),
    /// The parameter `p.name`, a `u32`.
    Number,
    /// The parameter `name()`, of this compute type.
    Value(&'static str),
    /// A `const`.
    Constant(u32),
    /// What stands in the place of the name.
    Word(&'static str),
    /// The session's fault flags, behind `fault` and `checked`.
    Faults,
}

/// All that a kernel's code depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ShaderKey {
    pub body: Cow<'static, str>,
    pub declarations: Vec<(Name, Declaration)>,
    /// The threads of a workgroup.
    pub group: u32,
    /// Whether they meet at barriers, so that all or none of them have to run.
    pub together: bool,
}

/// The WGSL type that `dtype` is computed in. `long` is a pair of words, and needs no extension.
pub fn compute_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F64 => "f64",
        DType::F32 | DType::F16 | DType::BF16 => "f32",
        DType::I64 => "long",
        DType::I32 | DType::I16 | DType::I8 => "i32",
        _ => "u32",
    }
}

impl ShaderKey {
    /// For each storage buffer, whether it is only read.
    pub fn bindings(&self) -> impl Iterator<Item = bool> {
        self.declarations.iter().filter_map(|(_, declaration)| match declaration {
            Declaration::Operand(operand) => Some(operand.is_read_only()),
            Declaration::Faults => Some(false),
            _ => None,
        })
    }

    fn find(&self, name: &str) -> Option<&Declaration> {
        self.declarations
            .iter()
            .find(|(known, _)| known == name)
            .map(|(_, declaration)| declaration)
    }

    pub fn source(&self) -> String {
        let (mut text, mut fields, mut binding) = (self.expanded_body(), Vec::new(), 0);
        for (name, declaration) in &self.declarations {
            binding +=
                u32::from(matches!(declaration, Declaration::Operand(_) | Declaration::Faults));
            match declaration {
                Declaration::Operand(operand) => {
                    text += &operand.source(name, binding, &mut fields)
                }
                Declaration::Number => fields.push(name.to_string()),
                Declaration::Value(ty) => {
                    fields.extend([format!("{name}_low"), format!("{name}_high")]);
                    text += &format!(
                        "fn {name}() -> {ty} {{ return {ty}_of_bits(vec2(p.{name}_low, p.{name}_high)); }}\n"
                    );
                }
                Declaration::Constant(value) => text += &format!("const {name} = {value}u;\n"),
                Declaration::Word(word) => text = text.replace(&**name, word),
                Declaration::Faults => {
                    text += &include_str!("shader/faults.wgsl")
                        .replace("$BINDING", &binding.to_string());
                }
            }
        }
        text += &include_str!("shader/main.wgsl")
            .replace(
                "$FIELDS",
                &String::from_iter(fields.iter().map(|field| format!("{field}: u32, "))),
            )
            .replace("$GROUP", &self.group.to_string())
            .replace("$THREAD", if self.together { "first" } else { "first + local" });
        library(text.contains("f64")) + &text
    }

    fn expanded_body(&self) -> String {
        let repeated = |lines: String, (mark, name)| match self.find(name) {
            Some(Declaration::Constant(count)) if lines.contains(mark) => {
                (0..*count).map(|number| lines.replace(mark, &number.to_string())).collect()
            }
            _ => lines,
        };
        let mut text = String::new();
        for line in self.body.lines() {
            let line =
                match line.trim_start().strip_prefix('?').and_then(|rest| rest.split_once(' ')) {
                    Some((name, _)) if self.find(name).is_none() => continue,
                    Some((_, rest)) => rest,
                    None => line,
                };
            text +=
                &[("$R", "ROWS"), ("$C", "SPANS")].into_iter().fold(format!("{line}\n"), repeated);
        }
        text
    }
}

/// Each op as a function `OP_TYPE`, and the conversions between compute types.
fn library(with_f64: bool) -> String {
    let for_types = |text: &str, types: &[&str]| {
        String::from_iter(
            types.iter().filter(|ty| with_f64 || **ty != "f64").map(|ty| text.replace("$T", ty)),
        )
    };
    [
        for_types(include_str!("shader/ordered.wgsl"), &["f32", "f64", "i32", "u32", "long"]),
        for_types(include_str!("shader/native.wgsl"), &["f32", "f64", "i32", "u32"]),
        for_types(include_str!("shader/real.wgsl"), &["f32", "f64"]),
        for_types(include_str!("shader/f64.wgsl"), &["f64"]),
        for_types(include_str!("shader/bitwise.wgsl"), &["i32", "u32", "long"]),
        for_types(include_str!("shader/word.wgsl"), &["i32", "u32"]),
        concat!(
            include_str!("shader/f32.wgsl"),
            include_str!("shader/long.wgsl"),
            include_str!("shader/bits.wgsl")
        )
        .into(),
    ]
    .concat()
}
