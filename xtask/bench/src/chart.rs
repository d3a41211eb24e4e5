//! Draws the ratios as an SVG picture.

use crate::rows::Measured;

/// Where a ratio of 1 lies, and how far each doubling moves.
const ONE: f64 = 370.0;
const DOUBLING: f64 = 64.0;
const ROW_HEIGHT: usize = 18;
/// The room above a panel's rows, for its heading and its axis.
const HEADING_HEIGHT: usize = 32;

/// A panel for each group of rows, all on one logarithmic scale. Each row that has a ratio gets a
/// bar, with a tick at its target.
pub fn chart(results: &[Measured]) -> String {
    let rows: Vec<_> = results.iter().filter_map(|it| Some((it, it.ratio?))).collect();
    let mut panels = String::new();
    let mut y = 24;
    for group in rows.chunk_by(|a, b| a.0.group == b.0.group) {
        y += HEADING_HEIGHT;
        panels += &panel(group, y);
        y += ROW_HEIGHT * group.len();
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='730' height='{}' font-family='sans-serif' \
         font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n<text x='10' y='20'>Our \
         speed as a ratio to what each row is compared with. A tick is the target; orange misses \
         it.</text>\n{panels}</svg>\n",
        y + 10
    )
}

fn x(ratio: f64) -> f64 {
    ONE + DOUBLING * ratio.log2().clamp(-2.5, 4.5)
}

fn panel(rows: &[(&Measured, f64)], top: usize) -> String {
    let heading = top - 6;
    let bottom = top + ROW_HEIGHT * rows.len();
    let mut svg =
        format!("<text x='10' y='{heading}' font-weight='bold'>{}</text>\n", rows[0].0.group);
    // Stripes lead the eye from a name to its bar and its figure.
    for y in (top..bottom).step_by(2 * ROW_HEIGHT) {
        svg += &format!("<path d='M6 {y}H724v{ROW_HEIGHT}H6' fill='#f3f3f3'/>\n");
    }
    for ratio in [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0] {
        svg += &format!(
            "<path d='M{x} {top}V{bottom}' stroke='#ddd'/><text x='{x}' y='{heading}' \
             text-anchor='middle' fill='#666'>{ratio}×</text>\n",
            x = x(ratio)
        );
    }
    for (y, &(row, ratio)) in (top..).step_by(ROW_HEIGHT).zip(rows) {
        let fill = if row.misses_target { "#e08214" } else { "#2166ac" };
        let line = y + 13;
        svg += &format!(
            "<text x='10' y='{line}'>{}</text><path d='M{ONE} {}H{:.1}v12H{ONE}' fill='{fill}'/>\
             <text x='720' y='{line}' text-anchor='end'>{ratio:.2}×</text>",
            row.row,
            y + 3,
            x(ratio)
        );
        if let Some(target) = row.target {
            svg += &format!("<path d='M{:.1} {}v16' stroke='black'/>", x(target), y + 1);
        }
        svg += "\n";
    }
    svg
}
