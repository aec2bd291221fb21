use eagerlink::verbs::{Kind, Sink, Source, Supports, Ud};

struct Borrowed<'a>(&'a mut [u8]);

impl Source for Borrowed<'_> {} //~ E0277 Payload
impl Sink for Borrowed<'_> {} //~ E0277 Payload

struct Invented;

impl Kind for Invented {} //~ E0277 sealed::Kind
impl Supports<Invented> for Ud {} //~ E0277 sealed::Prepare

fn main() {}
