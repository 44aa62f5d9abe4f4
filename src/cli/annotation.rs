//! GitHub's workflow commands, which show a message beside a line of a pull request.

use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use super::problem::{Problem, Severity};
use super::terminal::without_controls;

/// Writes on standard error, which the runner reads too, so that standard output can still be JSON.
pub fn annotate(problem: &Problem, title: &str) {
    let workspace = std::env::var_os("GITHUB_WORKSPACE").map(PathBuf::from);
    let file = within(Path::new(&problem.file), workspace.as_deref());
    // The exit status tells of the problem even if this cannot be written.
    let _ = io::stderr().write_all(command(problem, &file, title).as_bytes());
}

/// GitHub knows a file by its path in the repository, whichever folder the command runs in.
fn within(file: &Path, workspace: Option<&Path>) -> PathBuf {
    let resolved = || {
        let path = std::path::absolute(file).ok()?;
        // The file itself may be a link, and it is the link that the pull request has.
        let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        Some(path.strip_prefix(workspace?.canonicalize().ok()?).ok()?.to_owned())
    };
    resolved().unwrap_or_else(|| file.components().filter(|part| *part != Component::CurDir).collect())
}

fn command(problem: &Problem, file: &Path, title: &str) -> String {
    let name = match problem.severity {
        Severity::Error => "error",
        Severity::Warning => "warning",
        Severity::Notice => "notice",
    };
    let place = problem.line.zip(problem.column).map(|(line, column)| format!(",line={line},col={column}"));
    let (file, title) = (property(&file.display().to_string()), property(title));
    format!("::{name} file={file}{},title={title}::{}\n", place.unwrap_or_default(), data(&problem.message))
}

fn data(text: &str) -> String {
    without_controls(&text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A")).into_owned()
}

fn property(text: &str) -> String {
    data(text).replace(':', "%3A").replace(',', "%2C")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_can_end_a_property_or_start_another_command() {
        let mut problem = Problem::with(Path::new(""), "100%0A\r\n::error::forged\x1b");
        (problem.line, problem.column) = (Some(3), Some(7));
        assert_eq!(
            command(&problem, Path::new("a,line=1::b.yaml"), "test: x"),
            "::error file=a%2Cline=1%3A%3Ab.yaml,line=3,col=7,title=test%3A x::100%250A%0D%0A::error::forged\\u001b\n"
        );
    }
}
