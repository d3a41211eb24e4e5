//! Draws the ratios as an SVG picture.

use crate::rows::Measured;

/// Where a ratio of 1 lies, and how far each doubling moves.
const ONE: f64 = 370.0;
const DOUBLING: f64 = 64.0;

/// A bar for each row that has a ratio, on a logarithmic scale, with a tick at its target.
pub fn chart(results: &[Measured]) -> String {
    let x = |ratio: f64| ONE + DOUBLING * ratio.log2().clamp(-2.5, 4.5);
    let rows: Vec<_> = results.iter().filter_map(|it| Some((it, it.ratio?))).collect();
    let bottom = 44 + 20 * rows.len();
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='730' height='{}' font-family='sans-serif' \
         font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n<text x='10' y='20'>Our \
         speed as a ratio to what each row is compared with. A tick is the target; orange misses \
         it.</text>\n",
        bottom + 24
    );
    for ratio in [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0] {
        let (x, y) = (x(ratio), bottom + 14);
        svg += &format!(
            "<path d='M{x} 36V{bottom}' stroke='#ddd'/><text x='{x}' y='{y}' \
             text-anchor='middle'>{ratio}×</text>\n"
        );
    }
    for (y, (row, ratio)) in (40..).step_by(20).zip(rows) {
        let missed = row.target.is_some_and(|target| ratio < target);
        let (fill, line) = (if missed { "#e08214" } else { "#2166ac" }, y + 12);
        svg += &format!(
            "<text x='10' y='{line}'>{}</text><path d='M{ONE} {y}H{:.1}v15H{ONE}' fill='{fill}'/>\
             <text x='720' y='{line}' text-anchor='end'>{ratio:.2}×</text>",
            row.row,
            x(ratio)
        );
        if let Some(target) = row.target {
            svg += &format!("<path d='M{:.1} {}v19' stroke='black'/>", x(target), y - 2);
        }
        svg += "\n";
    }
    svg + "</svg>\n"
}
