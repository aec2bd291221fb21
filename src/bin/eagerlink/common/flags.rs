//! The flags that choose a device and tune it. Most commands flatten [`DeviceArgs`]; one that
//! gives some of the flags another meaning flattens only the groups that it needs.

use std::{ffi::OsString, fmt::Display, path::PathBuf};

use eagerlink::{
    Result,
    params::{Params, ParamsBuilder},
    units::{AckTimeout, RetryCount, RnrRetry, RnrTimer},
    verbs::DeviceOptions,
};

use super::warn;

/// All the common flags.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct DeviceArgs {
    #[command(flatten)]
    pub port: PortArgs,
    #[command(flatten)]
    pub files: ParamsArgs,
    #[command(flatten)]
    pub retry: RetryArgs,
}

impl DeviceArgs {
    /// Loads the params that the flags describe, and prints their warnings.
    pub fn params(&self) -> Result<Params> {
        load(self.builder())
    }

    /// The params that the flags describe, not yet loaded. A child process loads this itself, so
    /// that warnings are printed once.
    pub fn builder(&self) -> ParamsBuilder {
        self.retry.apply(self.files.builder())
    }

    /// The same flags, for a child process.
    pub fn to_argv(&self) -> Vec<OsString> {
        [self.port.to_argv(), self.files.to_argv(), self.retry.to_argv()].concat()
    }
}

/// The ports at both ends.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct PortArgs {
    /// The device: shm, sim[:OPTIONS], an adapter such as mlx5_0[:PORT], or a list to choose from
    /// [default: EAGERLINK_DEVICE, or else chosen from those here]
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,
    /// The device at the other end of a local run [default: the same]
    #[arg(long, value_name = "NAME")]
    pub peer_device: Option<String>,
    /// The entry of the port's GID table to use [default: chosen by type and address]
    #[arg(long, value_name = "N")]
    pub gid_index: Option<u8>,
}

impl PortArgs {
    pub fn to_argv(&self) -> Vec<OsString> {
        let flags = [
            flag("device", self.device.as_ref()),
            flag("peer-device", self.peer_device.as_ref()),
            flag("gid-index", self.gid_index),
        ];
        flags.into_iter().flatten().collect()
    }
}

/// Params files and single keys.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ParamsArgs {
    /// A params file, read after the shipped ones and EAGERLINK_PARAMS; may be repeated
    #[arg(long = "params", value_name = "FILE")]
    pub params_files: Vec<PathBuf>,
    /// Set one params key for every device; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = key_and_value)]
    pub params_keys: Vec<(String, String)>,
    /// Never use the eager RDMA ring
    #[arg(long)]
    pub no_eager: bool,
}

impl ParamsArgs {
    /// The params that the flags describe; pass them to [`load`].
    pub fn builder(&self) -> ParamsBuilder {
        let mut builder = self.params_files.iter().fold(Params::builder(), ParamsBuilder::file);
        for (key, value) in &self.params_keys {
            builder = builder.set(key, value);
        }
        if self.no_eager {
            builder = builder.disable_eager_rdma();
        }
        builder
    }

    pub fn to_argv(&self) -> Vec<OsString> {
        let files = self
            .params_files
            .iter()
            .map(|path| OsString::from_iter(["--params=".as_ref(), path.as_os_str()]));
        let keys =
            self.params_keys.iter().map(|(key, value)| format!("--set={key}={value}").into());
        files.chain(keys).chain(self.no_eager.then(|| "--no-eager".into())).collect()
    }
}

/// The retransmission settings.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct RetryArgs {
    /// Retransmissions after an ACK timeout or a sequence error, 0 to 7
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub retry_cnt: Option<RetryCount>,
    /// Retransmissions when the peer has no receive posted, 0 to 7; 7 is without end
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub rnr_retry: Option<RnrRetry>,
    /// The wait for an acknowledgement: a code from 0 to 31, or a duration such as 67ms
    #[arg(long, value_name = "CODE|TIME", allow_negative_numbers = true)]
    pub ack_timeout: Option<AckTimeout>,
    /// The wait after "receiver not ready": a code from 0 to 31, or a duration such as 1ms
    #[arg(long, value_name = "CODE|TIME", allow_negative_numbers = true)]
    pub min_rnr_timer: Option<RnrTimer>,
}

impl RetryArgs {
    pub fn apply(&self, builder: ParamsBuilder) -> ParamsBuilder {
        let builder = self.retry_cnt.into_iter().fold(builder, ParamsBuilder::retry_cnt);
        let builder = self.rnr_retry.into_iter().fold(builder, ParamsBuilder::rnr_retry);
        let builder = self.ack_timeout.into_iter().fold(builder, ParamsBuilder::ack_timeout);
        self.min_rnr_timer.into_iter().fold(builder, ParamsBuilder::min_rnr_timer)
    }

    pub fn to_argv(&self) -> Vec<OsString> {
        let flags = [
            flag("retry-cnt", self.retry_cnt),
            flag("rnr-retry", self.rnr_retry),
            flag("ack-timeout", self.ack_timeout),
            flag("min-rnr-timer", self.min_rnr_timer),
        ];
        flags.into_iter().flatten().collect()
    }
}

/// Loads params, and prints their warnings.
pub fn load(builder: ParamsBuilder) -> Result<Params> {
    let params = builder.load()?;
    params.warnings().iter().for_each(warn);
    Ok(params)
}

/// How to open a device with these params and `--gid-index`.
pub fn device_options(params: &Params, gid_index: Option<u8>) -> DeviceOptions {
    let options = DeviceOptions::default().params(params.clone());
    gid_index.map(u32::from).into_iter().fold(options, DeviceOptions::gid_index)
}

fn flag(name: &str, value: Option<impl Display>) -> Option<OsString> {
    Some(format!("--{name}={}", value?).into())
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    #[derive(Parser)]
    struct Child {
        #[command(flatten)]
        flags: super::DeviceArgs,
    }

    #[test]
    fn a_child_process_gets_every_flag() {
        let line = "child --device sim:loss=0.1,seed=7 --peer-device rxe1 --gid-index 3 \
                    --params a.ini --params=-b.ini --set mtu=512 --no-eager --retry-cnt 0 \
                    --rnr-retry 7 --ack-timeout 67ms --min-rnr-timer 0";
        let parent = Child::parse_from(line.split(' ')).flags;
        let child = Child::parse_from([vec!["child".into()], parent.to_argv()].concat()).flags;
        assert_eq!(format!("{child:?}"), format!("{parent:?}"));
    }
}
