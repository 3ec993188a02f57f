//! Checks the declarations of `ofi-sys` and `ucx-sys` against the libraries' real headers.
//!
//! Each crate's source is translated into a C file of static assertions, which the C compiler then judges. A structure gets
//! a *mirror* in C with the members that Rust has, so that the two layouts can be compared. `CPATH` selects other headers.
//! What no static assertion can tell, the same file checks when it is [`running`].

mod running;
mod translation;

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use libtest_mimic::{Arguments, Trial};
use syn::parse::{ParseStream, Parser};
use syn::{FnArg, ForeignItemFn, Item, Signature, Type};
use translation::{c_type, c_value, function_pointer, last_name, named_type};

const OFI_HEADERS: &[&str] = &[
    "rdma/fabric.h",
    "rdma/fi_atomic.h",
    "rdma/fi_cm.h",
    "rdma/fi_domain.h",
    "rdma/fi_endpoint.h",
    "rdma/fi_errno.h",
    "rdma/fi_rma.h",
    "rdma/fi_tagged.h",
];
const UCX_HEADERS: &[&str] = &["ucp/api/ucp.h", "ucs/debug/log_def.h"];

/// The structures that have grown, that we allocate, and that the library may use to their ends.
const USED_WHOLE: [&str; 2] = ["fi_cq_attr", "fi_cq_err_entry"];

/// The C file for one crate.
#[derive(Default)]
struct Assertions {
    text: String,
    /// The body of `main`.
    statements: String,
    /// The unions, which have no names in C.
    unions: Vec<syn::ItemUnion>,
}

impl Assertions {
    fn of(source: &str) -> Self {
        let items = syn::parse_file(source).unwrap().items;
        let mut this = Self::default();
        for item in &items {
            if let Item::Union(union) = item {
                this.unions.push(union.clone());
            }
        }
        items.iter().for_each(|item| this.add_item(item));
        this
    }

    fn assert(&mut self, condition: String, name: &str) {
        writeln!(self.text, "_Static_assert({condition}, \"{name} differs\");").unwrap();
    }

    fn assert_type(&mut self, theirs: &str, ours: &str, name: &str) {
        self.assert(format!("__builtin_types_compatible_p(typeof({theirs}), {ours})"), name);
    }

    fn add_item(&mut self, item: &Item) {
        let is_public = |visibility| matches!(visibility, &syn::Visibility::Public(_));
        match item {
            // That is the version of the declarations, and not of the headers.
            Item::Const(constant) if constant.ident == "API" => {}
            Item::Const(constant) if is_public(&constant.vis) => {
                let name = constant.ident.to_string();
                let ours = format!("({}){}", c_type(&constant.ty), c_value(&constant.expr));
                self.assert(format!("{name} == {ours}"), &name);
            }
            // A pointer stands for it only as an argument.
            Item::Type(alias) if alias.ident == "va_list" => {}
            Item::Type(alias) => {
                let name = alias.ident.to_string();
                self.assert_type(&name, &c_type(&alias.ty), &name);
            }
            Item::Struct(structure) => self.add_structure(structure),
            Item::Fn(function) if is_public(&function.vis) => self.add_function(&function.sig),
            Item::Macro(list) if list.ident.is_none() => {
                let all = |input: ParseStream<'_>| {
                    std::iter::from_fn(|| (!input.is_empty()).then(|| input.parse())).collect()
                };
                let functions: Vec<ForeignItemFn> = all.parse2(list.mac.tokens.clone()).unwrap();
                for function in &functions {
                    self.add_function(&function.sig);
                    self.statements += &running::checks_of(function);
                }
            }
            _ => {}
        }
    }

    fn add_function(&mut self, signature: &Signature) {
        let arguments = signature.inputs.iter().map(|argument| match argument {
            FnArg::Typed(argument) => &*argument.ty,
            FnArg::Receiver(_) => panic!("a C function has no `self`"),
        });
        let name = signature.ident.to_string();
        self.assert_type(
            &format!("&{name}"),
            &function_pointer(arguments, &signature.output),
            &name,
        );
    }

    /// The members of the union, if the type is one.
    fn members_of(&self, rust: &Type) -> Option<Vec<(String, String)>> {
        let Type::Path(named) = rust else { return None };
        let union = self.unions.iter().find(|union| union.ident == last_name(&named.path))?;
        let members = union.fields.named.iter();
        Some(
            members
                .map(|member| (member.ident.as_ref().unwrap().to_string(), c_type(&member.ty)))
                .collect(),
        )
    }

    fn add_structure(&mut self, structure: &syn::ItemStruct) {
        let name = structure.ident.to_string();
        let is_like_c = |attribute: &syn::Attribute| {
            attribute.path().is_ident("repr")
                && attribute.parse_args::<syn::Ident>().is_ok_and(|layout| layout == "C")
        };
        assert!(structure.attrs.iter().any(is_like_c), "{name} needs `repr(C)`");
        let theirs = named_type(&name);
        let mirror = format!("struct mirror_of_{name}");
        let mut declarations = String::new();
        let mut members = Vec::new();
        for field in &structure.fields {
            let field_name = field.ident.as_ref().unwrap().to_string();
            let field_name = field_name.trim_end_matches('_').to_owned();
            let Some(variants) = self.members_of(&field.ty) else {
                declarations += &format!("{} {field_name}; ", c_type(&field.ty));
                members.push((field_name, c_type(&field.ty)));
                continue;
            };
            let inner: String =
                variants.iter().map(|(name, ours)| format!("{ours} {name}; ")).collect();
            declarations += &format!("union {{ {inner}}} {field_name}; ");
            members.extend(
                variants.into_iter().map(|(name, ours)| (format!("{field_name}.{name}"), ours)),
            );
        }
        writeln!(self.text, "{mirror} {{ {declarations}}};").unwrap();

        if members.last().unwrap().0 != "_rest" {
            self.assert(
                format!("sizeof({theirs}) == sizeof({mirror})"),
                &format!("the size of {name}"),
            );
        } else if USED_WHOLE.contains(&name.as_str()) {
            self.assert(
                format!("sizeof({theirs}) <= sizeof({mirror})"),
                &format!("the size of {name}"),
            );
        }
        for (member, ours) in members.iter().filter(|(member, _)| !member.starts_with('_')) {
            let place = format!("offsetof({theirs}, {member}) == offsetof({mirror}, {member})");
            self.assert(place, &format!("the place of {name}.{member}"));
            self.assert_type(
                &format!("(({theirs} *)0)->{member}"),
                ours,
                &format!("the type of {name}.{member}"),
            );
        }
    }
}

/// What the compiler or the program objects to, if anything.
fn objections(headers: &[&str], source: &str) -> Option<String> {
    let system = [
        "dlfcn.h", "errno.h", "stddef.h", "stdint.h", "stdio.h", "stdlib.h", "unistd.h", "signal.h",
    ];
    let includes: String =
        system.iter().chain(headers).map(|header| format!("#include <{header}>\n")).collect();
    let Assertions { text, statements, .. } = Assertions::of(source);
    let folder = tempfile::tempdir().unwrap();
    let program = format!("{includes}{text}{}", running::program(&statements));
    std::fs::write(folder.path().join("check.c"), program).unwrap();
    let output = Command::new("sh")
        .args(["-c", "cc -w -Wno-int-conversion -D_GNU_SOURCE check.c -ldl && ./a.out"])
        .current_dir(&folder)
        .output()
        .unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

/// All of a crate's source, as one file.
fn source_of(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap();
    let root = read("lib.rs");
    let modules = root.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    let modules: String = modules.map(|module| read(&format!("{module}.rs"))).collect();
    root.clone() + &modules.replace("//!", "//")
}

fn trial(name: &str, headers: &[&str], test: fn()) -> Trial {
    let is_skipped =
        Command::new("cc").arg("--version").output().is_err() || objections(headers, "").is_some();
    let note = if is_skipped { ": skipped without a C compiler and the headers" } else { "" };
    let test = move || {
        test();
        Ok(())
    };
    Trial::test(format!("the_declarations_of_{name}_match_its_headers{note}"), test)
        .with_ignored_flag(is_skipped)
}

/// The declarations pass, and each of these changes to them fails with its name.
fn check(name: &str, headers: &[&str], mistakes: &[[&str; 3]]) {
    let source = source_of(name);
    if let Some(text) = objections(headers, &source) {
        panic!("{text}");
    }
    for [right, wrong, blamed] in mistakes {
        let text = objections(headers, &source.replacen(right, wrong, 1)).unwrap_or_default();
        assert!(text.contains(&format!("{blamed} differs")), "`{wrong}` has passed: {text}");
    }
}

fn check_libfabric() {
    let mistakes = [
        ["FI_PEEK: u64 = 1 << 19", "FI_PEEK: u64 = 1 << 20", "FI_PEEK"],
        ["_blocking: [usize; 3]", "_blocking: [usize; 2]", "the place of fi_ops_cq.strerror"],
        ["_internal: [usize; 8]", "_internal: [usize; 4]", "the size of fi_context2"],
        ["mr_mode: c_int", "mr_mode: c_uint", "the type of fi_domain_attr.mr_mode"],
        ["command: c_int", "command: u64", "fi_control"],
        [
            ".atomic, readwritevalid)",
            ".atomic, compwritevalid)",
            "the jump of fi_fetch_atomicvalid",
        ],
        [
            "(*object.cast::<fid_ep>()).ops, cancel)",
            "(*object.cast::<fid_ep>()).ops, getopt)",
            "the jump of fi_cancel",
        ],
        ["FABRIC_1.1", "FABRIC_1.4", "the version of fi_fabric"],
    ];
    check("ofi-sys", OFI_HEADERS, &mistakes);
}

fn check_ucx() {
    let mistakes = [
        ["removes: c_int", "removes: usize", "ucp_tag_probe_nb"],
        ["ucs_status_t = c_schar", "ucs_status_t = c_int", "ucs_status_t"],
        [
            "pub send: Option<unsafe extern \"C\" fn(",
            "pub send: Option<extern \"C\" fn(u8, ",
            "ucp_request_param_t.cb.send",
        ],
    ];
    check("ucx-sys", UCX_HEADERS, &mistakes);
}

fn main() {
    let trials = vec![
        trial("libfabric", OFI_HEADERS, check_libfabric),
        trial("ucx", UCX_HEADERS, check_ucx),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
