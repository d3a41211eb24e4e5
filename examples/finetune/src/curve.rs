//! The loss curve, as an SVG picture.

/// The plot's left, top, width and height in a picture of 720 by 400.
const PLOT: [f64; 4] = [64.0, 24.0, 630.0, 320.0];
/// With more steps than this, each point is the mean of several.
const POINTS: usize = 1000;

/// The least of 1, 2 or 5 times a power of ten of which at most six make up `span`.
fn tick(span: f64) -> f64 {
    let power = 10f64.powf((span / 6.0).log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power * 6.0 >= span).unwrap_or(10.0) * power
}

pub fn draw(losses: &[f32]) -> String {
    let [left, top, width, height] = PLOT;
    let steps = losses.len() as f64;
    let highest = f64::from(losses.iter().copied().fold(1e-3, f32::max));
    let x_tick = tick(steps).max(1.0);
    let y_tick = tick(highest);
    let rows = (highest / y_tick).ceil();
    let x = |step: f64| left + step / steps * width;
    let y = |loss: f64| top + height * (1.0 - loss / (rows * y_tick));

    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 400" width="720" height="400" font-family="sans-serif" font-size="13">"#,
    );
    svg += r#"<rect width="720" height="400" fill="white"/>"#;
    let digits = (-y_tick.log10().floor()).max(0.0) as usize;
    for loss in (0..=rows as u32).map(|row| f64::from(row) * y_tick) {
        svg += &format!(r#"<path d="M{left} {:.1}h{width}" stroke="gainsboro"/>"#, y(loss));
        svg += &format!(
            r#"<text x="{}" y="{:.1}" text-anchor="end">{loss:.digits$}</text>"#,
            left - 8.0,
            y(loss) + 4.0
        );
    }
    for step in (0..=losses.len()).step_by(x_tick as usize) {
        svg += &format!(
            r#"<text x="{:.1}" y="{}" text-anchor="middle">{step}</text>"#,
            x(step as f64),
            top + height + 20.0
        );
    }
    svg += r#"<text x="379" y="390" text-anchor="middle">step</text><text transform="translate(18 184) rotate(-90)" text-anchor="middle">loss</text>"#;
    let run = losses.len().div_ceil(POINTS).max(1);
    let point = |(number, part): (usize, &[f32])| {
        let mean = f64::from(part.iter().sum::<f32>()) / part.len() as f64;
        format!("{:.1},{:.1} ", x((number * run + part.len()) as f64), y(mean))
    };
    // With its round ends, even one step shows.
    let points = String::from_iter(losses.chunks(run).enumerate().map(point));
    svg + &format!(
        r#"<path d="M{points}h0" fill="none" stroke="steelblue" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"/></svg>"#
    )
}
