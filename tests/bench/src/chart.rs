//! Draws the file benchmarks' totals, as multiples of the block device's, in SVG.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde::Deserialize;

use crate::files::System;
use crate::stats::Estimate;

const BARS: [(&str, &str); 3] = [
    (System::Pvisor.name(), "#0b63c5"),
    (System::Virtiofsd.name(), "#e08a1e"),
    (System::Runc.name(), "#9aa0a6"),
];
const LABEL_WIDTH: usize = 190;
const PANEL_WIDTH: usize = 340;
/// The rest of a panel is for the bar's figure.
const LONGEST_BAR: f64 = 280.0;
const TOP: usize = 84;
const BAR_HEIGHT: usize = 12;
const ROW_HEIGHT: usize = BAR_HEIGHT * BARS.len() + 10;

/// Prints a chart of the file benchmarks, with a panel for each engine.
#[derive(Parser)]
#[command(bin_name = "pvisor-bench chart")]
pub struct Chart {
    /// JSON reports. Where two have the same figure, the later counts
    #[arg(required = true)]
    reports: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Report {
    setting: Setting,
    benchmarks: Vec<Benchmark>,
}

#[derive(Deserialize)]
struct Setting {
    engine: Option<String>,
    emulated_lab: bool,
}

#[derive(Deserialize)]
struct Benchmark {
    name: String,
    runs: Vec<Run>,
}

#[derive(Deserialize)]
struct Run {
    peer: String,
    round: u32,
    warm_up: bool,
    readings: Vec<Reading>,
}

#[derive(Deserialize)]
struct Reading {
    metric: String,
    value: f64,
}

struct Bar {
    panel: usize,
    row: usize,
    /// An index into `BARS`.
    peer: usize,
    ratio: f64,
}

#[derive(Default)]
struct Figure {
    panels: Vec<String>,
    rows: Vec<String>,
    bars: Vec<Bar>,
}

impl Chart {
    pub fn draw(&self) -> Result<String> {
        let mut figure = Figure::default();
        for path in &self.reports {
            let json = fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
            let report = serde_json::from_slice(&json);
            figure.add(&report.with_context(|| format!("{path:?} is not a report"))?);
        }
        ensure!(!figure.bars.is_empty(), "no report has totals of both block and another peer");
        figure.svg()
    }
}

impl Benchmark {
    /// The median of the rounds' own ratios.
    fn ratio_to_block(&self, peer: &str, metric: &str) -> Option<f64> {
        let of = |peer| self.runs.iter().filter(move |run| run.peer == peer && !run.warm_up);
        let value = |run: &Run| Some(run.readings.iter().find(|r| r.metric == metric)?.value);
        let ratios = of(peer).filter_map(|run| {
            let block = of(System::Block.name()).find(|block| block.round == run.round)?;
            Some(value(run)? / value(block)?)
        });
        Some(Estimate::of(ratios.collect())?.median)
    }
}

fn index_of(names: &mut Vec<String>, name: &str) -> usize {
    names.iter().position(|known| known == name).unwrap_or_else(|| {
        names.push(name.to_owned());
        names.len() - 1
    })
}

impl Figure {
    fn add(&mut self, report: &Report) {
        let engine = report.setting.engine.as_deref().unwrap_or("unknown");
        let lab = if report.setting.emulated_lab { ", in the emulated lab" } else { "" };
        let title = format!("{engine} engine{lab}");
        for benchmark in &report.benchmarks {
            for case in ["rootfs cold", "rootfs warm", "volume cold", "volume warm"] {
                for (peer, (name, _)) in BARS.iter().enumerate() {
                    let ratio = benchmark.ratio_to_block(name, &format!("{case}: total"));
                    let Some(ratio) = ratio else { continue };
                    let panel = index_of(&mut self.panels, &title);
                    let row = index_of(&mut self.rows, &format!("{}, {case}", benchmark.name));
                    self.bars.retain(|bar| (bar.panel, bar.row, bar.peer) != (panel, row, peer));
                    self.bars.push(Bar { panel, row, peer, ratio });
                }
            }
        }
    }

    fn svg(&self) -> Result<String> {
        let width = LABEL_WIDTH + PANEL_WIDTH * self.panels.len();
        let bottom = TOP + ROW_HEIGHT * self.rows.len();
        let height = bottom + 22;
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
             viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='13' fill='#202124'>\n\
             <rect width='{width}' height='{height}' fill='white'/>\n\
             <text x='10' y='22' font-weight='bold'>\
             Time as a multiple of ext4 on virtio-blk (shorter is better)</text>\n"
        );
        for (index, (name, colour)) in BARS.iter().enumerate() {
            let x = 10 + 100 * index;
            writeln!(svg, "<rect x='{x}' y='34' width='12' height='12' fill='{colour}'/>")?;
            writeln!(svg, "<text x='{}' y='45'>{name}</text>", x + 17)?;
        }
        for (row, name) in self.rows.iter().enumerate() {
            let (x, y) = (LABEL_WIDTH - 10, TOP + ROW_HEIGHT * row + ROW_HEIGHT / 2);
            writeln!(svg, "<text x='{x}' y='{y}' text-anchor='end'>{name}</text>")?;
        }
        for (panel, title) in self.panels.iter().enumerate() {
            let x = LABEL_WIDTH + PANEL_WIDTH * panel;
            let bars = self.bars.iter().filter(|bar| bar.panel == panel);
            let scale = LONGEST_BAR / bars.clone().map(|bar| bar.ratio).fold(1.0, f64::max);
            let one = x as f64 + scale;
            writeln!(
                svg,
                "<text x='{x}' y='{}' font-weight='bold'>{title}</text>\n\
                 <path d='M{one:.1} {}V{bottom}' stroke='#80868b' stroke-dasharray='3'/>\n\
                 <text x='{one:.1}' y='{}' text-anchor='middle'>block = 1</text>",
                TOP - 12,
                TOP - 4,
                bottom + 14,
            )?;
            for &Bar { row, peer, ratio, .. } in bars {
                let (y, length) = (TOP + ROW_HEIGHT * row + BAR_HEIGHT * peer, ratio * scale);
                writeln!(
                    svg,
                    "<rect x='{x}' y='{y}' width='{length:.1}' height='{}' fill='{}'/>\n\
                     <text x='{:.1}' y='{}' font-size='11' stroke='white' stroke-width='3' \
                     paint-order='stroke'>{ratio:.2}</text>",
                    BAR_HEIGHT - 1,
                    BARS[peer].1,
                    x as f64 + length + 4.0,
                    y + BAR_HEIGHT - 2,
                )?;
            }
        }
        Ok(svg + "</svg>\n")
    }
}
