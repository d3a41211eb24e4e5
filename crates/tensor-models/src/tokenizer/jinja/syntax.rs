//! Parsing, and the spellings of transformers' Jinja2 that minijinja's parser lacks.

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::machinery::ast::Stmt;
use minijinja::machinery::{self, Token, WhitespaceConfig};

use crate::tokenizer::python::{check_size, is_space};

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
    // Within a tag, Jinja2 takes any of Unicode's spaces. This copy has ASCII's, at the same offsets.
    let mut plain = String::new();
    for letter in source.chars() {
        if is_space(letter) && !letter.is_ascii_whitespace() {
            plain += &" ".repeat(letter.len_utf8());
        } else {
            plain.push(letter);
        }
    }
    // The parser reports a bad token, with its line.
    let tokens = machinery::tokenize(&plain, false, Default::default(), WHITESPACE);
    let mut out = String::new();
    let mut copied = 0;
    let mut starts_tag = false;
    let mut is_in_tag = false;
    for (count, (token, span)) in tokens.map_while(Result::ok).enumerate() {
        ensure!(count < MAX_TOKENS, "it has more than {MAX_TOKENS} words and signs");
        let (start, end) = (span.start_offset as usize, span.end_offset as usize);
        out += if is_in_tag { &plain[copied..start] } else { &source[copied..start] };
        match token {
            // That block only marks the assistant's text, and has a scope of its own.
            Token::Ident("generation") if starts_tag => out += "with",
            Token::Ident("endgeneration") if starts_tag => out += "endwith",
            Token::String(_) => out += &translate_escapes(&source[start..end])?,
            _ => out += &source[start..end],
        }
        copied = end;
        is_in_tag = !matches!(token, Token::TemplateData(_) | Token::BlockEnd | Token::VariableEnd);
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
