//! `anabranch init`, `schema` and `completions`

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::failure::{Failure, Outcome};
use super::output::Output;
use super::{DEFAULT_FOLDER, logging};

const SCHEMA_FILE: &str = ".schema.json";

#[derive(clap::Subcommand)]
pub enum Setup {
    /// Make a folder with a first topology, and the schema that gives an editor its completions
    #[command(after_help = "Examples:\n  anabranch init\n  anabranch init jobs")]
    Init {
        /// The folder to make. Nothing in it is overwritten but the schema
        #[arg(default_value = DEFAULT_FOLDER)]
        folder: PathBuf,
    },
    /// Print the JSON Schema of a topology file
    #[command(after_help = "Examples:\n  anabranch schema > anabranch.schema.json")]
    Schema,
    /// Print the script that completes this command in a shell
    #[command(
        after_help = "Examples:\n  anabranch completions bash > ~/.local/share/bash-completion/completions/anabranch"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Setup {
    pub fn execute(self, mut command: clap::Command) -> Outcome {
        let text = match self {
            Self::Init { folder } => return init(&folder),
            Self::Schema => anabranch::json_schema().into_bytes(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command, "anabranch", &mut script);
                script
            }
        };
        let mut output = Output::new();
        output.data(text.trim_ascii_end()).and(output.flush())
    }
}

fn init(folder: &Path) -> Outcome {
    let (starter, schema) = (folder.join("hello.yaml"), folder.join(SCHEMA_FILE));
    let failed = |path: &Path, error: io::Error| Failure::failed(format!("cannot make {}: {error}", path.display()));
    fs::create_dir_all(folder).map_err(|error| failed(folder, error))?;
    fs::write(&schema, anabranch::json_schema() + "\n").map_err(|error| failed(&schema, error))?;
    let text = format!("# yaml-language-server: $schema=./{SCHEMA_FILE}\n{}", include_str!("starter.yaml"));
    match File::create_new(&starter).and_then(|mut file| file.write_all(text.as_bytes())) {
        Ok(()) => logging::note(format!("made {}", starter.display())),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            logging::note(format!("kept {}", starter.display()))
        }
        Err(error) => return Err(failed(&starter, error)),
    }
    let argument = if folder == Path::new(DEFAULT_FOLDER) { String::new() } else { format!(" {}", folder.display()) };
    logging::note(format!("next: `anabranch run{argument}`, open the address that it prints, and edit the file"));
    Ok(())
}
