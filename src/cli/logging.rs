//! Standard error: the log, one line per event, and a command's own messages.

use std::fmt;
use std::io::{self, Write};
use std::sync::OnceLock;

use clap::builder::styling::Style;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use super::failure::{Failure, Outcome};
use super::terminal::{BAD, DOUBTFUL, GOOD, has_colour, printable, printable_line};
use super::wording::closest;

/// The parts of this program that log, each under `anabranch::`.
const PARTS: [&str; 10] =
    ["cli", "client", "instance", "log", "operator", "runtime", "server", "state", "task", "watch"];
const DEPENDENCIES: [&str; 6] = ["hyper_util", "mio", "notify", "reqwest", "rustls", "rustls_platform_verifier"];
const LEVELS: [&str; 6] = ["off", "error", "warn", "info", "debug", "trace"];

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct LogArgs {
    /// How to write the log on standard error
    #[arg(long, global = true, env = "ANABRANCH_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// What to log: a level (error, warn, info, debug, trace), or a filter such as `anabranch::runtime=debug,rustls=warn`
    #[arg(long, global = true, env = "ANABRANCH_LOG", value_name = "FILTER", default_value = "info")]
    log: String,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogArgs {
    pub fn install(&self) -> Outcome {
        let format = *FORMAT.get_or_init(|| self.log_format);
        check_targets(&self.log)?;
        let filter = EnvFilter::builder().parse(directives(&self.log));
        let filter = filter.map_err(|error| Failure::usage(format!("invalid --log `{}`: {error}", self.log)))?;
        let lines = Lines { format, colour: has_colour(&io::stderr()) };
        Ok(tracing_subscriber::registry().with(filter).with(lines).try_init()?)
    }
}

/// Any word is a valid filter, so a misspelt one would silently select nothing.
fn check_targets(filter: &str) -> Outcome {
    let parts = PARTS.map(|part| format!("anabranch::{part}"));
    let known = || parts.iter().map(String::as_str).chain(["anabranch"]).chain(DEPENDENCIES);
    for directive in filter.split(',').map(str::trim).filter(|directive| directive.parse::<LevelFilter>().is_err()) {
        let target = directive.split(['=', '[']).next().unwrap_or_default();
        // A filter selects the targets that begin with it.
        let is_within = |name: &str| name != "anabranch" && target.starts_with(&format!("{name}::"));
        if known().any(|name| name.starts_with(target) || is_within(name)) {
            continue;
        }
        if !directive.contains(['=', ':']) {
            let advice = closest(target, LEVELS).unwrap_or_else(|| format!("the levels are {}", LEVELS.join(", ")));
            return Err(Failure::usage(format!("invalid --log `{filter}`: `{target}` is no level; {advice}")));
        }
        let advice = closest(target, known()).unwrap_or_else(|| format!("the parts are {}", parts.join(", ")));
        tell(Level::WARN, "warning: ", &format!("--log names `{target}`, which logs nothing; {advice}"));
    }
    Ok(())
}

/// A bare level applies to this program alone. Its dependencies log only errors, unless they are named.
fn directives(filter: &str) -> String {
    let own = |directive: &str| match directive.parse::<LevelFilter>() {
        Ok(LevelFilter::OFF) => "off,anabranch=off".to_owned(),
        Ok(level) => format!("anabranch={level}"),
        Err(_) => directive.to_owned(),
    };
    let given: Vec<_> = filter.split(',').map(str::trim).filter(|directive| !directive.is_empty()).map(own).collect();
    format!("error,anabranch=info,{}", given.join(","))
}

/// Tells why the command, or a part of its work, failed. No filter hides it, and it may take several lines.
pub fn error(message: impl fmt::Display) {
    tell(Level::ERROR, "error: ", &message.to_string());
}

pub fn warning(message: impl fmt::Display) {
    if tracing::enabled!(Level::WARN) {
        tell(Level::WARN, "warning: ", &message.to_string());
    }
}

/// Tells what the command did or is waiting for.
pub fn note(message: impl fmt::Display) {
    if tracing::enabled!(Level::INFO) {
        tell(Level::INFO, "", &message.to_string());
    }
}

fn tell(level: Level, label: &str, message: &str) {
    if FORMAT.get() == Some(&LogFormat::Json) {
        return write_line(&json_line(level, Fields { message: message.to_owned(), ..Fields::default() }));
    }
    let style = style_of(level, has_colour(&io::stderr()) && !label.is_empty());
    write_line(&format!("{style}{label}{style:#}{}", printable(message)));
}

/// Writes each event as one line, whatever its text holds.
struct Lines {
    format: LogFormat,
    colour: bool,
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let level = *event.metadata().level();
        write_line(&match self.format {
            LogFormat::Text => text_line(level, &fields, self.colour),
            LogFormat::Json => json_line(level, fields),
        });
    }
}

fn text_line(level: Level, fields: &Fields, colour: bool) -> String {
    let mut text = fields.message.clone();
    for (name, value) in &fields.others {
        match value.as_str() {
            Some(word) if !word.is_empty() && !word.contains([' ', '"']) => text += &format!(" {name}={word}"),
            _ => text += &format!(" {name}={value}"),
        }
    }
    let style = style_of(level, colour);
    format!("{} {style}{level:5}{style:#} {}", now(), printable_line(&text))
}

fn json_line(level: Level, fields: Fields) -> String {
    let mut line = serde_json::Map::new();
    line.insert("time".to_owned(), now().into());
    line.insert("level".to_owned(), level.as_str().to_ascii_lowercase().into());
    line.insert("message".to_owned(), fields.message.into());
    for (name, value) in fields.others {
        line.entry(name).or_insert(value);
    }
    printable_line(&serde_json::Value::Object(line).to_string()).into_owned()
}

fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}

fn style_of(level: Level, colour: bool) -> Style {
    match level {
        _ if !colour => Style::new(),
        Level::ERROR => BAD,
        Level::WARN => DOUBTFUL,
        Level::INFO => GOOD,
        _ => Style::new().dimmed(),
    }
}

fn write_line(line: &str) {
    // A log that cannot be written must not stop the work. One write keeps the lines of several processes apart.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

#[derive(Default)]
struct Fields {
    message: String,
    others: Vec<(&'static str, serde_json::Value)>,
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = value.to_owned(),
            // Where a dependency's record came from, added by the bridge from the `log` crate.
            name if name.starts_with("log.") => {}
            name => self.others.push((name, value.into())),
        }
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.others.push((field.name(), value.into()));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        if field.name() != "log.line" {
            self.others.push((field.name(), value.into()));
        }
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.others.push((field.name(), value.into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hostile() -> Fields {
        Fields { message: "rejected\nINFO forged \x1b[2J".to_owned(), others: vec![("tasks", 4.into())] }
    }

    #[test]
    fn an_event_takes_one_plain_line_in_either_format() {
        let text = text_line(Level::WARN, &hostile(), false);
        assert!(text.ends_with("Z WARN  rejected\\nINFO forged \\u001b[2J tasks=4"), "{text}");
        let json: serde_json::Value = serde_json::from_str(&json_line(Level::WARN, hostile())).unwrap();
        assert_eq!(
            (&json["message"], &json["level"], &json["tasks"]),
            (&hostile().message.into(), &"warn".into(), &4.into())
        );
    }

    #[test]
    fn every_part_that_logs_is_known_to_the_filter() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let (mut paths, mut seen) = (vec![root.join("src"), root.join("crates")], 0);
        while let Some(path) = paths.pop() {
            if let Ok(entries) = path.read_dir() {
                paths.extend(entries.map(|entry| entry.unwrap().path()));
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                for rest in std::fs::read_to_string(&path).unwrap().split("target: \"anabranch::").skip(1) {
                    let part = rest.split([':', '"']).next().unwrap();
                    assert!(PARTS.contains(&part), "`{part}` in {}", path.display());
                    seen += 1;
                }
            }
        }
        assert!(seen > 0);
    }

    #[test]
    fn a_bare_level_leaves_dependencies_quiet() {
        assert_eq!(directives("debug, rustls=warn"), "error,anabranch=info,anabranch=debug,rustls=warn");
    }
}
