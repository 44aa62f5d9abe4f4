//! `anabranch graph`

use std::collections::BTreeMap;
use std::path::PathBuf;

use anabranch::GraphNode;

use super::failure::Outcome;
use super::output::Output;
use super::variables::VariableArgs;

const EXAMPLES: &str = "\
Examples:
  anabranch graph revenue.yaml
  anabranch graph revenue.yaml --format dot | dot -Tsvg > revenue.svg";

/// Draw a topology's sources, steps and outputs
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Graph {
    /// The topology file
    file: PathBuf,
    /// The language to draw in
    #[arg(long, env = "ANABRANCH_FORMAT", default_value = "mermaid")]
    format: Language,
    #[command(flatten)]
    variables: VariableArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    Mermaid,
    Dot,
    Json,
}

impl Graph {
    pub fn execute(self) -> Outcome {
        let (graph, mut output) = (self.variables.load(&self.file)?.graph()?, Output::new());
        let is_dot = match self.format {
            Language::Json => return output.json(&graph).and(output.flush()),
            language => matches!(language, Language::Dot),
        };
        output.line(if is_dot { "digraph {\n  rankdir=LR\n  node [shape=box]" } else { "flowchart LR" })?;
        let numbers: BTreeMap<_, _> = graph.nodes.iter().enumerate().map(|(at, node)| (&node.id, at)).collect();
        for (group, nodes) in graph.nodes.chunk_by(|a, b| a.flow == b.flow).enumerate() {
            let (flow, indent) = (nodes[0].flow.as_ref(), if nodes[0].flow.is_some() { "    " } else { "  " });
            let (open, close) = match (flow, is_dot) {
                (None, _) => (None, None),
                (Some(flow), true) => {
                    (Some(format!("  subgraph cluster_{group} {{\n    label=\"{flow}\"")), Some("  }"))
                }
                (Some(flow), false) => (Some(format!("  subgraph f{group} [\"{flow}\"]")), Some("  end")),
            };
            let shape = if is_dot { dot } else { mermaid };
            let lines = nodes.iter().map(|node| format!("{indent}n{}{}", numbers[&node.id], shape(node)));
            open.into_iter().chain(lines).chain(close.map(str::to_owned)).try_for_each(|line| output.line(line))?;
        }
        for edge in &graph.edges {
            let (arrow, style) = match (is_dot, edge.side) {
                (true, side) => ("->", if side { " [style=dashed]" } else { "" }),
                (false, side) => (if side { "-.->" } else { "-->" }, ""),
            };
            output.line(format_args!("  n{} {arrow} n{}{style}", numbers[&edge.from], numbers[&edge.to]))?;
        }
        if is_dot {
            output.line("}")?;
        }
        output.flush()
    }
}

fn title(node: &GraphNode) -> String {
    node.name.as_ref().map_or(node.kind.clone(), |name| format!("{} {name}", node.kind))
}

fn dot(node: &GraphNode) -> String {
    let [title, detail] = [&title(node), &node.detail].map(|text| text.replace('\\', r"\\").replace('"', "\\\""));
    format!(" [label=\"{title}\\n{detail}\"{}]", if node.flow.is_none() { ", style=rounded" } else { "" })
}

fn mermaid(node: &GraphNode) -> String {
    let escape = |c: char| if "\"<>&#`$%".contains(c) { format!("#{};", u32::from(c)) } else { c.to_string() };
    let [title, detail] = [&title(node), &node.detail].map(|text| text.chars().map(escape).collect::<String>());
    let (open, close) = if node.flow.is_none() { ("([", "])") } else { ("[", "]") };
    format!("{open}\"{title}<br>{detail}\"{close}")
}
