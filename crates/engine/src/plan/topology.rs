//! [`Topology`], the public handle to a compiled plan, and the ways to compile one from text or from a file.

use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use super::{Extensions, Plan, files};
use crate::definition::reference;
use crate::definition::{Definition, Diagnostic, Document, Variables};

/// More than any file that is accepted, so that a huge one is refused without being read.
const MAX_READ_BYTES: u64 = 8 << 20;

/// A topology that has been checked and compiled. Clones share it.
///
/// ```
/// # mod anabranch { pub use anabranch_engine::{definition::Diagnostic, plan::Topology}; }
/// let topology = anabranch::Topology::from_yaml(
///     "{name: large, sources: {orders: {topic: orders}},
///       flows: {large: {from: orders, steps: [filter: value.total > 100], to: large-orders}}}",
/// )?;
/// assert_eq!(topology.name(), "large");
/// # Ok::<(), anabranch::Diagnostic>(())
/// ```
#[derive(Clone)]
pub struct Topology(Arc<Compiled>);

struct Compiled {
    document: Document,
    variables: Variables,
    extensions: Extensions,
    description: Option<String>,
    warnings: Vec<Diagnostic>,
    plan: Arc<Plan>,
}

impl Topology {
    /// Compiles the text of a topology file, with the defaults of its `vars`.
    pub fn from_yaml(text: &str) -> Result<Self, Diagnostic> {
        Self::compile(Document::new("", text), &Variables::default())
    }

    /// Like [`Topology::from_yaml`], for text that uses these functions and processors.
    pub fn from_yaml_with(text: &str, extensions: &Extensions) -> Result<Self, Diagnostic> {
        Self::compile_with(Document::new("", text), &Variables::default(), extensions)
    }

    /// Reads and compiles a topology file, with the defaults of its `vars`. The files that it refers to must be in its
    /// own folder, or below.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Diagnostic> {
        Self::from_file_with(path, &Extensions::default())
    }

    /// Like [`Topology::from_file`], for a file that uses these functions and processors.
    pub fn from_file_with(path: impl AsRef<Path>, extensions: &Extensions) -> Result<Self, Diagnostic> {
        let path = path.as_ref();
        let (file, mut bytes) = (path.display().to_string(), Vec::new());
        if let Err(error) = File::open(path).and_then(|opened| opened.take(MAX_READ_BYTES).read_to_end(&mut bytes)) {
            return Err(Diagnostic {
                file: Some(file),
                line: 1,
                column: 1,
                message: format!("cannot read it: {error}"),
            });
        }
        Self::compile_at(Document::from_bytes(file, &bytes)?, &Variables::default(), extensions, path, folder_of(path))
    }

    /// Compiles `document`, with `variables` overriding its `vars`. The error is its first mistake.
    pub fn compile(document: Document, variables: &Variables) -> Result<Self, Diagnostic> {
        Self::compile_with(document, variables, &Extensions::default())
    }

    /// Like [`Topology::compile`], for a document that uses these functions and processors.
    pub fn compile_with(
        document: Document,
        variables: &Variables,
        extensions: &Extensions,
    ) -> Result<Self, Diagnostic> {
        let definition = Definition::parse(&document, variables)?;
        Self::from_definition(definition, document, variables, extensions)
    }

    /// Compiles `document` as the file `path`, and reads the files that it refers to. None may lie outside `folder`.
    pub fn compile_at(
        document: Document,
        variables: &Variables,
        extensions: &Extensions,
        path: &Path,
        folder: &Path,
    ) -> Result<Self, Diagnostic> {
        let within = || {
            let (own, folder) = (fs::canonicalize(folder_of(path)).ok()?, fs::canonicalize(folder).ok()?);
            Some(own.strip_prefix(folder).ok()?.join(path.file_name()?))
        };
        Self::compile_reading(document, variables, extensions, &mut |written| {
            let from = within().ok_or_else(|| format!("the topology file is not in {}", folder.display()))?;
            reference::read_within(folder, &reference::resolve(&from, written)?)
        })
    }

    /// Compiles `document`. `read` returns the content of a file, given its path as the document writes it.
    #[doc(hidden)]
    pub fn compile_reading(
        document: Document,
        variables: &Variables,
        extensions: &Extensions,
        read: files::Read<'_>,
    ) -> Result<Self, Diagnostic> {
        let definition = Definition::parse(&document, variables)?;
        Self::from_definition_reading(definition, document, variables, extensions, read)
    }

    /// Compiles the `definition` that `document` and `variables` give, with the files that the document holds.
    pub(crate) fn from_definition(
        definition: Definition,
        document: Document,
        variables: &Variables,
        extensions: &Extensions,
    ) -> Result<Self, Diagnostic> {
        let given = document.referenced.clone();
        let absent = "only the topology's text was given; load it from its file, or use `Document::with_file`";
        Self::from_definition_reading(definition, document, variables, extensions, &mut |path| {
            given.get(path).cloned().ok_or_else(|| absent.to_owned())
        })
    }

    fn from_definition_reading(
        mut definition: Definition,
        mut document: Document,
        variables: &Variables,
        extensions: &Extensions,
        read: files::Read<'_>,
    ) -> Result<Self, Diagnostic> {
        definition.files = files::read_files(&definition, read)?;

        // The document keeps the files, so that it can be compiled again without reading them.
        document.referenced.clone_from(&definition.files);
        let (plan, warnings) = Plan::compile(&definition, extensions)?;
        let (variables, extensions, description) = (variables.clone(), extensions.clone(), definition.description);
        Ok(Self(Arc::new(Compiled { document, variables, extensions, description, warnings, plan: Arc::new(plan) })))
    }

    /// Its `name`, which is its identity.
    pub fn name(&self) -> &str {
        self.0.plan.name().as_str()
    }

    /// Its `description`, if it has one.
    pub fn description(&self) -> Option<&str> {
        self.0.description.as_deref()
    }

    /// What looks like a mistake, but does not keep it from running.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.0.warnings
    }

    /// The text that it was compiled from.
    pub fn document(&self) -> &Document {
        &self.0.document
    }

    #[doc(hidden)]
    pub fn plan(&self) -> &Arc<Plan> {
        &self.0.plan
    }

    /// The same document with other overrides.
    #[doc(hidden)]
    pub fn with_variables(&self, variables: &Variables) -> Result<Self, Diagnostic> {
        Self::compile_with(self.0.document.clone(), variables, &self.0.extensions)
    }

    /// Parses the document again. The definition is not kept, because its tests can be far larger than the plan.
    #[doc(hidden)]
    pub fn definition(&self) -> Result<Definition, Diagnostic> {
        Definition::parse(&self.0.document, &self.0.variables)
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl fmt::Debug for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Topology({}, revision {})", self.name(), self.0.plan.revision())
    }
}
