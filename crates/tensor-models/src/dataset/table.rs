//! CSV with a `text` column, as programs and spreadsheets save it.

use anyhow::{Context, Result, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord};

use super::{Line, Record};

const DELIMITERS: [u8; 3] = *b",;\t";
/// No text has this byte, so each row is one cell.
const NO_DELIMITER: u8 = 0;
/// A title may come before the header, which is within this many rows.
const HEADER_ROWS: usize = 10;

struct Header {
    delimiter: u8,
    /// The byte at which the rows below it start.
    end: usize,
    cells: StringRecord,
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes())
}

fn is_text_column(cell: &str) -> bool {
    cell.trim().trim_matches(['"', '\u{feff}']).eq_ignore_ascii_case("text")
}

/// The first of the first `rows` that has a cell `text`, with whichever delimiter.
fn find_header(text: &str, rows: usize) -> Option<Header> {
    let filled = |cells: &StringRecord| cells.iter().filter(|cell| !cell.trim().is_empty()).count();
    let find = |delimiter| {
        let mut reader = reader(text, delimiter);
        let mut widest_above = 0;
        for _ in 0..rows {
            let cells = reader.records().next()?.ok()?;
            // Below a row that is as wide, `text` is a value and no name.
            if cells.iter().any(is_text_column) && filled(&cells).max(2) > widest_above {
                return Some(Header { delimiter, end: reader.position().byte() as usize, cells });
            }
            widest_above = widest_above.max(filled(&cells));
        }
        None
    };
    DELIMITERS.into_iter().filter_map(find).min_by_key(|header| header.end)
}

/// Whether the first line is a header of several one-word names, which prose is not.
pub fn starts_with_header(text: &str) -> bool {
    let is_name = |cell: &str| cell.chars().all(|c| c.is_alphanumeric() || c == '_');
    find_header(text, 1)
        .is_some_and(|Header { cells, .. }| cells.len() > 1 && cells.iter().all(is_name))
}

pub fn read(mut text: String) -> Result<Vec<(Line, Record)>> {
    // A quote that is open at the end then takes in a line break, as any other does.
    text.push('\n');
    let Some(header) = find_header(&text, HEADER_ROWS) else {
        let first = format!("{:.60}", text.trim_start().lines().next().unwrap_or_default());
        bail!(
            "it has no column `text`, and starts with {first:?}; give the column to learn from that name"
        );
    };
    let width = header.cells.len();
    let columns = Vec::from_iter((0..width).filter(|at| is_text_column(&header.cells[*at])));
    let [column] = columns[..] else {
        bail!("it has {} columns `text`; rename all but one", columns.len());
    };

    let (above, body) = text.split_at(header.end);
    // Of a single column, a spreadsheet need not quote the commas.
    let mut reader = reader(body, if width == 1 { NO_DELIMITER } else { header.delimiter });
    let mut records = Vec::new();
    let mut row = StringRecord::new();
    let mut next = Line(1);
    next.pass(above);
    let mut start = 0;
    while reader.read_record(&mut row)? {
        let end = reader.position().byte() as usize;
        let raw = &body[start..end];
        // The reader skips the empty lines before a row.
        let line = Line(next.0 + raw.len() - raw.trim_start_matches('\n').len());
        next.pass(raw);
        start = end;
        // Files that were joined repeat their header, and one pasted from Markdown ends with a fence.
        let is_header =
            row.iter().map(|cell| cell.trim_start_matches('\u{feff}')).eq(&header.cells);
        if !is_header && raw.trim() != "```" && row.iter().any(|cell| !cell.trim().is_empty()) {
            let text = text_of(&row, raw, &header, column).context(line)?;
            records.extend(Record::document(text).map(|record| (line, record)));
        }
    }
    Ok(records)
}

/// The cell in `column`, unless the row's cells may have slipped. `raw` is the row as it is written.
fn text_of<'a>(
    row: &'a StringRecord,
    raw: &str,
    header: &Header,
    column: usize,
) -> Result<&'a str> {
    let width = header.cells.len();
    let spans_lines = row.iter().any(|cell| cell.contains('\n'));
    ensure!(
        !spans_lines || raw.matches('"').count().is_multiple_of(2),
        "a quote is not closed; close it, and double each quote within a text"
    );
    ensure!(
        row.len() >= width && row.iter().skip(width).all(|cell| cell.trim().is_empty()),
        "the header has {width} cells, and this row has {}; put quotes around a text that has a delimiter or a line break",
        row.len()
    );
    // In a table that is typed as `id, text`, the space belongs to the delimiter.
    match row[column].strip_prefix(' ').filter(|_| header.cells[column].starts_with(' ')) {
        Some(text) if text.starts_with('"') => bail!("a space comes before a quote; remove it"),
        text => Ok(text.unwrap_or(&row[column])),
    }
}
