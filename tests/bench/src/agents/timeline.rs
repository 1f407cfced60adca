//! Memory over time, and its chart in SVG.

use std::fmt::Write;

use anyhow::Result;

const COLOURS: [&str; 4] = ["#e08a1e", "#0b63c5", "#188038", "#80868b"];
const LEFT: f64 = 60.0;
const BOTTOM: f64 = 370.0;
const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 290.0;

/// Seconds and MiB, in order of time.
#[derive(Default)]
pub struct Timeline(pub Vec<(f64, f64)>);

impl Timeline {
    pub fn peak(&self) -> f64 {
        self.0.iter().map(|&(_, mib)| mib).fold(0.0, f64::max)
    }

    /// In MiB times seconds.
    pub fn integral(&self) -> f64 {
        self.0.windows(2).map(|pair| (pair[1].0 - pair[0].0) * pair[0].1.midpoint(pair[1].1)).sum()
    }

    fn end(&self) -> f64 {
        self.0.last().map_or(0.0, |&(seconds, _)| seconds)
    }
}

/// Round numbers from 0 to `most`.
fn ticks(most: f64) -> impl Iterator<Item = f64> {
    let power = 10_f64.powf((most / 8.0).log10().floor());
    let step = [1.0, 2.0, 5.0].map(|n| n * power).into_iter().find(|step| most / step <= 8.0);
    let step = step.unwrap_or(10.0 * power);
    (0..).map(move |n| f64::from(n) * step).take_while(move |&tick| tick <= most)
}

pub fn chart(caption: &str, budget: f64, arms: &[(&str, Timeline)]) -> Result<String> {
    let end = arms.iter().map(|(_, line)| line.end()).fold(10.0, f64::max);
    let top = arms.iter().map(|(_, line)| line.peak()).fold(budget.max(10.0), f64::max);
    let x = |seconds: f64| (LEFT + WIDTH * seconds / end).round();
    let y = |mib: f64| (BOTTOM - HEIGHT * mib.max(0.0) / top).round();
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='810' height='400' viewBox='0 0 810 400' \
         font-family='sans-serif' font-size='13' fill='#202124'>\n\
         <rect width='810' height='400' fill='white'/>\n\
         <text x='10' y='22' font-weight='bold'>Host memory in MiB (lower is better)</text>\n\
         <text x='10' y='40'>{caption}</text>\n\
         <path d='M{LEFT} {0}h{WIDTH}' stroke='#202124' stroke-dasharray='3'/>\n\
         <text x='780' y='{0}' dy='-4' text-anchor='end'>budget</text>\n",
        y(budget)
    );
    for mib in ticks(top) {
        writeln!(svg, "<path d='M{LEFT} {}h{WIDTH}' stroke='#e8eaed'/>", y(mib))?;
        writeln!(svg, "<text x='54' y='{}' dy='4' text-anchor='end'>{mib}</text>", y(mib))?;
    }
    for time in ticks(end) {
        writeln!(svg, "<text x='{}' y='388' text-anchor='middle'>{time} s</text>", x(time))?;
    }
    for (index, ((name, line), colour)) in arms.iter().zip(COLOURS).enumerate() {
        let mut points: Vec<_> =
            line.0.iter().map(|&(time, mib)| format!("{},{}", x(time), y(mib))).collect();
        points.dedup();
        let left = 10 + 130 * index;
        writeln!(
            svg,
            "<rect x='{left}' y='50' width='12' height='12' fill='{colour}'/>\n\
             <text x='{left}' dx='17' y='61'>{name}</text>\n\
             <polyline points='{}' fill='none' stroke='{colour}' stroke-width='2'/>",
            points.join(" ")
        )?;
    }
    Ok(svg + "</svg>\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_integral_weighs_uneven_samples_by_their_time() {
        let line = Timeline(vec![(0.0, 0.0), (1.0, 10.0), (11.0, 10.0), (13.0, 0.0)]);
        assert_eq!((line.integral(), line.peak()), (115.0, 10.0));
    }
}
