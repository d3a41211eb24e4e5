//! Parsing, and the spellings of transformers' Jinja2 that minijinja's parser lacks.

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::machinery::ast::Stmt;
use minijinja::machinery::{self, Token, WhitespaceConfig};

use crate::text::python::check_size;

/// The parser recurses on chains such as `not not x`. Long templates have a tenth of this.
const MAX_TOKENS: usize = 50_000;

const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };

/// The syntax tree of what [`translate`] gave.
pub fn parse(source: &str) -> Result<Stmt<'_>> {
    machinery::parse(source, "", Default::default(), WHITESPACE).map_err(|e| {
        let cause = e.detail().map_or(e.kind().to_string(), Into::into);
        anyhow!("line {}: {cause}", e.line().unwrap_or(1))
    })
}

/// The same template in minijinja's syntax.
pub fn translate(source: &str) -> Result<String> {
    check_size(source.len())?;
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    // The parser reports a bad token, with its line.
    let tokens = machinery::tokenize(&source, false, Default::default(), WHITESPACE);
    let mut out = String::new();
    let mut copied = 0;
    let mut starts_tag = false;
    for (count, (token, span)) in tokens.map_while(Result::ok).enumerate() {
        ensure!(count < MAX_TOKENS, "it has more than {MAX_TOKENS} words and signs");
        let (start, end) = (span.start_offset as usize, span.end_offset as usize);
        let replacement = match token {
            // That block only marks the assistant's text, and has a scope of its own.
            Token::Ident("generation") if starts_tag => Some("with".into()),
            Token::Ident("endgeneration") if starts_tag => Some("endwith".into()),
            Token::String(_) => Some(translate_escapes(&source[start..end])?),
            _ => None,
        };
        if let Some(replacement) = replacement {
            out += &source[copied..start];
            out += &replacement;
            copied = end;
        }
        starts_tag = matches!(token, Token::BlockStart);
    }
    Ok(out + &source[copied..])
}

fn translate_escapes(literal: &str) -> Result<String> {
    let mut out = String::new();
    let mut letters = literal.chars();
    while let Some(letter) = letters.next() {
        if letter != '\\' {
            out.push(letter);
            continue;
        }
        match letters.next() {
            None | Some('\n') => {}
            Some('a') => out += r"\x07",
            Some('v') => out += r"\x0b",
            Some('/') => out += r"\\/",
            Some('N') => bail!(r"the escape \N is not supported"),
            Some('U') => {
                let digits: String = letters.by_ref().take(8).collect();
                let letter = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
                let letter = letter.with_context(|| format!(r"\U{digits} is no character"))?;
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    out += &format!(r"\u{unit:04x}");
                }
            }
            Some(other) => out.extend(['\\', other]),
        }
    }
    Ok(out)
}
