//! Gathering files, variables and explicit values, and resolving them for one device.

use std::{
    collections::HashSet,
    env, fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    ParamsFile, Settings, Source, Unapplied,
    file::Section,
    keys::{Assignment, Key, Scope, Values},
    slips::Slip,
    variables::{self, Variable},
};
use crate::{
    Error, Result,
    units::{AckTimeout, RetryCount, RnrRetry, RnrTimer},
};

/// The name and the text of each file in `hca-params/`.
const SHIPPED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/hca_params.rs"));
const SYSTEM_FILE: &str = "/etc/eagerlink/hca-params.ini";
const FILES_VARIABLE: &str = "EAGERLINK_PARAMS";
const FILES_ONLY: &str = "only a device's own section in a params file can vouch for its order";

/// Every layer of parameters, loaded and checked. Cloning is cheap.
///
/// From weakest to strongest, the layers are: built-in values, the shipped files,
/// `/etc/eagerlink/hca-params.ini`, the files in `EAGERLINK_PARAMS` (colon-separated), files given
/// to the [builder](Self::builder), `EAGERLINK_<KEY>` variables, and values given to the builder.
/// Files merge key by key, and a device's own section beats any file's default section, except
/// where that turns the eager ring off: see `docs/params.md`.
///
/// ```
/// use eagerlink::params::Params;
///
/// let params = Params::builder().set("ack_timeout", "67ms").load()?;
/// assert_eq!(params.settings(0x2c9, 4123).retry().ack_timeout.get(), 14);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone)]
pub struct Params(Arc<Layers>);

#[derive(Default)]
struct Layers {
    /// What the program has in place of built-in values.
    defaults: Vec<Assignment>,
    /// The sections of each file, weakest first.
    files: Vec<Vec<Section>>,
    /// Variables, then explicit values.
    overrides: Vec<Assignment>,
    /// An unknown variable that may be meant to turn the ring off.
    slip: Option<Source>,
    warnings: Vec<String>,
}

impl Params {
    /// Loads the shipped files, the system's file and the environment.
    pub fn load() -> Result<Self> {
        Self::builder().load()
    }

    /// Starts a set of parameters with more files or explicit values.
    pub fn builder() -> ParamsBuilder {
        ParamsBuilder::default()
    }

    /// The files that the environment adds: the system's, and those in `EAGERLINK_PARAMS`.
    pub fn environment_files() -> Vec<PathBuf> {
        [SYSTEM_FILE.into()].into_iter().chain(listed_files()).collect()
    }

    /// What was suspect but not wrong, each with its file and line or its variable.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// The settings of a device that reports these ids. Sections with a `device_name` are left out:
    /// [`Device::settings`](crate::verbs::Device::settings) has those too.
    pub fn settings(&self, vendor_id: u32, part_id: u32) -> Settings {
        self.settings_of("", vendor_id, part_id)
    }

    pub(crate) fn settings_of(&self, port: &str, vendor_id: u32, part_id: u32) -> Settings {
        let mut values = Values::default();
        self.0.defaults.iter().for_each(|assignment| assignment.apply(&mut values));
        let mut unapplied = Vec::new();
        let is_own = |section: &Section| section.names(vendor_id, part_id);
        let admitted =
            |file| Vec::from_iter(<[_]>::iter(file).filter(|it: &&Section| it.admits(port)));
        let files: Vec<_> = self.0.files.iter().map(Vec::as_slice).map(admitted).collect();
        let sections = || files.iter().flatten();

        for section in sections().filter(|section| section.is_default() && !is_own(section)) {
            unapplied.extend_from_slice(&section.foreign);
            for assignment in &section.assignments {
                if assignment.key.scope == Scope::Tuning {
                    assignment.apply(&mut values);
                } else if !assignment.shuts_gate() {
                    let reason = "a default section only tunes, or turns the eager ring off";
                    unapplied.push(Unapplied::new(
                        assignment.key.name,
                        assignment.source.clone(),
                        reason,
                    ));
                }
            }
        }
        for section in sections().filter(|section| is_own(section)) {
            unapplied.extend_from_slice(&section.foreign);
            for assignment in &section.assignments {
                assignment.apply(&mut values);
            }
        }
        let refusals = files.iter().flat_map(|file| default_refusals(file, is_own));
        for assignment in refusals.chain(&self.0.overrides) {
            assignment.apply(&mut values);
        }
        let mut concerned = sections().filter(|section| section.is_default() || is_own(section));
        let slip = concerned.find_map(|section| section.slip.clone()).or(self.0.slip.clone());
        Settings::new(vendor_id, part_id, values, unapplied, slip)
    }
}

/// The lines of `file`'s default sections that turn a device's ring off, whatever other files say.
/// The file itself can make an exception for the device, though not from `never`.
fn default_refusals<'a>(
    file: &'a [&Section],
    is_own: impl Fn(&Section) -> bool,
) -> impl Iterator<Item = &'a Assignment> {
    let own = file.iter().filter(|section| is_own(section)).flat_map(|it| &it.assignments);
    let excepted: HashSet<_> = own.map(|assignment| assignment.key.name).collect();
    let defaults = file.iter().filter(|section| section.is_default());
    defaults.flat_map(|section| &section.assignments).filter(move |assignment| {
        assignment.says_never()
            || assignment.shuts_gate() && !excepted.contains(assignment.key.name)
    })
}

impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Params")
            .field("files", &self.0.files.len())
            .field("overrides", &self.0.overrides)
            .finish_non_exhaustive()
    }
}

/// Adds files and explicit values to [`Params`]. Nothing is read or checked before
/// [`load`](Self::load). Of two files, or two values for one key, the later wins.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ParamsBuilder {
    files: Vec<Input>,
    defaults: Vec<(String, String)>,
    explicit: Vec<(String, String)>,
    ignore_environment: bool,
}

#[derive(Clone, Debug)]
enum Input {
    Path(PathBuf),
    Text { label: String, text: String },
}

impl ParamsBuilder {
    /// Adds the file at `path`, which must exist.
    pub fn file(mut self, path: impl AsRef<Path>) -> Self {
        self.files.push(Input::Path(path.as_ref().into()));
        self
    }

    /// Adds a file that is already in memory. Errors and sources call it `label`.
    pub fn text(mut self, label: impl Into<String>, text: impl Into<String>) -> Self {
        self.files.push(Input::Text { label: label.into(), text: text.into() });
        self
    }

    /// Sets `key` for every device, over files and variables. The eager ring can only be turned off
    /// this way: with `use_eager_rdma` 0, or `in_order_placement` never.
    pub fn set(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.explicit.push((key.into(), value.to_string()));
        self
    }

    /// Replaces the built-in value of a key that tunes, so that files and variables still override it.
    pub fn set_default(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.defaults.push((key.into(), value.to_string()));
        self
    }

    /// Sets `retry_cnt` for every device.
    pub fn retry_cnt(self, count: RetryCount) -> Self {
        self.set("retry_cnt", count)
    }

    /// Sets `rnr_retry` for every device.
    pub fn rnr_retry(self, count: RnrRetry) -> Self {
        self.set("rnr_retry", count)
    }

    /// Sets `ack_timeout` for every device.
    pub fn ack_timeout(self, timeout: AckTimeout) -> Self {
        self.set("ack_timeout", timeout)
    }

    /// Sets `min_rnr_timer` for every device.
    pub fn min_rnr_timer(self, timer: RnrTimer) -> Self {
        self.set("min_rnr_timer", timer)
    }

    /// Turns the eager ring off on every device.
    pub fn disable_eager_rdma(self) -> Self {
        self.set("use_eager_rdma", 0)
    }

    /// Leaves out `/etc/eagerlink/hca-params.ini` and every `EAGERLINK_` variable, so that the
    /// result is the same on any machine.
    pub fn ignore_environment(mut self) -> Self {
        self.ignore_environment = true;
        self
    }

    /// Reads and checks every layer.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a file that cannot be read or a value
    /// that its key does not take, with the file and line or the variable.
    pub fn load(self) -> Result<Params> {
        let mut layers = Layers::default();
        for (label, text) in SHIPPED {
            layers.add_file(ParamsFile::parse(label, text)?);
        }
        if !self.ignore_environment {
            layers.add_optional_file(Path::new(SYSTEM_FILE))?;
            layers.add_environment_files()?;
            layers.add_variables()?;
        }
        for input in &self.files {
            layers.add_file(match input {
                Input::Path(path) => ParamsFile::read(path)?,
                Input::Text { label, text } => ParamsFile::parse(label, text)?,
            });
        }
        for (name, value) in &self.defaults {
            let assignment = explicit(name, value)?;
            if assignment.key.scope != Scope::Tuning {
                let name = assignment.key.name;
                return Err(Error::invalid(format!(
                    "{name} takes no default: it is a device's own"
                )));
            }
            layers.defaults.push(assignment);
        }
        for (name, value) in &self.explicit {
            let assignment @ Assignment { key, .. } = explicit(name, value)?;
            if key.scope == Scope::Guarantee && !assignment.says_never() {
                return Err(Error::invalid(format!("cannot set {}: {FILES_ONLY}", key.name)));
            }
            layers.add_override(assignment);
        }
        layers.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Params(Arc::new(layers)))
    }
}

impl Layers {
    fn add_file(&mut self, file: ParamsFile) {
        self.files.push(file.sections);
        self.warnings.extend(file.warnings);
    }

    /// A file that is there but unreadable may say `never`, so only its absence is fine.
    fn add_optional_file(&mut self, path: &Path) -> Result<()> {
        if !matches!(path.try_exists(), Ok(false)) {
            self.add_file(ParamsFile::read(path)?);
        }
        Ok(())
    }

    fn add_environment_files(&mut self) -> Result<()> {
        for path in listed_files() {
            let file = ParamsFile::read(path)
                .map_err(|error| Error::invalid(format!("{error} (named in {FILES_VARIABLE})")))?;
            self.add_file(file);
        }
        Ok(())
    }

    fn add_variables(&mut self) -> Result<()> {
        for (name, variable) in variables::read() {
            let source = Source::Variable { name: name.as_str().into() };
            match variable {
                Variable::Key { key, value } => {
                    let assignment = Assignment::new(key, &value, source)
                        .map_err(|error| Error::invalid(format!("{name}: {error}")))?;
                    self.add_override(assignment);
                }
                Variable::Unknown { warning, shuts_gate } => {
                    self.warnings.push(warning);
                    self.slip = self.slip.take().or(shuts_gate.then_some(source));
                }
            }
        }
        Ok(())
    }

    fn add_override(&mut self, assignment: Assignment) {
        if assignment.key.scope == Scope::Permission && !assignment.turns_off() {
            self.warnings.push(format!(
                "{} can only turn eager RDMA off; to permit it, set use_eager_rdma = 1 in the device's section of a params file",
                assignment.source
            ));
        } else if assignment.key.scope == Scope::Guarantee && !assignment.says_never() {
            self.warnings.push(format!("{} is ignored: {FILES_ONLY}", assignment.source));
        } else {
            self.overrides.push(assignment);
        }
    }
}

fn explicit(name: &str, value: &str) -> Result<Assignment> {
    let unknown = || Error::invalid(Slip::new(name, value).describe(name));
    Assignment::new(Key::find(name.trim()).ok_or_else(unknown)?, value, Source::Explicit)
}

fn listed_files() -> Vec<PathBuf> {
    let list = env::var_os(FILES_VARIABLE).unwrap_or_default();
    env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::Layers;

    #[test]
    fn the_system_file_may_be_absent_but_not_unreadable() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("hca-params.ini");
        let mut layers = Layers::default();
        layers.add_optional_file(&path).unwrap();
        std::fs::write(&path, "[x]\nvendor_id = 1\nvendor_part_id = 2").unwrap();
        layers.add_optional_file(&path).unwrap();
        assert!(layers.files[0][0].names(1, 2));
        assert!(layers.add_optional_file(folder.path()).is_err());
    }
}
