use indicatif::HumanBytes;
use pvisor_image::{Listed, Reference, Store};
use pvisor_sandbox::{Result, Runtime};

use crate::images::{Bars, cannot, config};
use crate::output;

/// Use images from a registry without waiting for all of them
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Fetch all of an image, and print its digest
    Pull {
        /// The image, such as registry.example/team/agent:1
        image: Reference,
    },

    /// Make the index with which plain gzip layers can be read lazily
    Index {
        /// Push the index beside the image, where other machines find it
        #[arg(long)]
        push: bool,

        /// The image
        image: Reference,
    },

    /// Mount an image read-only as soon as it is usable, and print the path
    Mount {
        /// Ask the registry what the name means now, even if it is known here
        #[arg(long)]
        refresh: bool,

        /// The image
        image: Reference,
    },

    /// Unmount an image. Containers that use it keep it
    #[command(alias = "unmount")]
    Umount {
        /// Unmount every image
        #[arg(short, long, conflicts_with = "image")]
        all: bool,

        /// The image, or the path that `mount` has printed
        #[arg(required_unless_present = "all")]
        image: Option<String>,
    },

    /// List the images, and how much of each is here
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },

    /// Free what no image needs, and what is over the cache's limit
    Gc {
        /// First forget every image that is not mounted
        #[arg(short, long, conflicts_with = "images")]
        all: bool,

        /// Print JSON
        #[arg(long)]
        json: bool,

        /// Images to forget first
        images: Vec<Reference>,
    },

    /// What `mount` leaves running
    #[command(hide = true)]
    Serve,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        crate::images::pass_on_log();
        let store = || Store::open(config(runtime)?).map_err(cannot("open the image cache"));
        let bars = &Bars::default();
        match self.verb {
            Verb::Pull { image } => {
                let pulled =
                    store()?.pull(&image, bars).map_err(cannot(format!("pull {image}")))?;
                output::line(pulled.digest())
            }
            Verb::Index { push, image } => output::line(
                match store()?
                    .index(&image, push, bars)
                    .map_err(cannot(format!("index {image}")))?
                {
                    (0, _) => "no layer needs or can have an index".into(),
                    (count, Some(name)) => format!("layers indexed: {count}; pushed as {name}"),
                    (count, None) => {
                        format!("layers indexed: {count}; --push shares that with other machines")
                    }
                },
            ),
            Verb::Mount { refresh, image } => {
                let path = store()?
                    .mount(&image, refresh, bars)
                    .map_err(cannot(format!("mount {image}")))?;
                output::line(path.display())
            }
            Verb::Umount { image, .. } => {
                store()?.unmount(image.as_deref()).map_err(cannot("unmount"))
            }
            Verb::Ls { json } => {
                let images = store()?.list().map_err(cannot("list the images"))?;
                if json {
                    output::line(format_args!("{:#}", serde_json::json!(images)))
                } else {
                    table(&images)
                }
            }
            Verb::Gc { all, json, images } => {
                let done =
                    store()?.collect(&images, all).map_err(cannot("clean the image cache"))?;
                output::line(match json {
                    true => format!("{:#}", serde_json::json!(done)),
                    false => format!(
                        "freed {}; the cache holds {}",
                        HumanBytes(done.freed),
                        HumanBytes(done.used)
                    ),
                })
            }
            Verb::Serve => pvisor_image::serve().map_err(cannot("serve an image")),
        }
        .map(|()| 0)
    }
}

fn table(images: &[Listed]) -> Result<()> {
    let row = |image: &Listed| {
        [
            image.reference.to_string(),
            image.digest.hex()[..12].to_owned(),
            Vec::from_iter(image.formats.iter().copied()).join(","),
            HumanBytes(image.size).to_string(),
            format!("{}%", (image.cached * 100.0).floor()),
            image.mount.as_ref().map_or("-".into(), |path| path.display().to_string()),
        ]
    };
    let head = ["IMAGE", "DIGEST", "FORMAT", "SIZE", "CACHED", "MOUNT"].map(String::from);
    output::table(&[head].into_iter().chain(images.iter().map(row)).collect::<Vec<_>>())
}
