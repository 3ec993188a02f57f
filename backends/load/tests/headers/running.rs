//! The checks that need a running C program: which place of a table a call jumps through, and the versions of symbols.

use syn::{Expr, FnArg, ForeignItemFn, Pat, Token, punctuated::Punctuated};

use crate::translation::{c_type, last_name};

/// Until libfabric 1.20, a C program gets the very versions that are declared. Later it gets newer ones, with longer structures.
const PRELUDE: &str = r#"
static const char *checked;
static void differs(int signal) { fprintf(stderr, "%s differs\n", checked); _exit(1); }

static void check_version(const char *name, const char *version) {
    void *library = dlopen("libfabric.so.1", RTLD_LAZY);
    uint32_t (*release)(void) = dlsym(library, "fi_version");
    void *declared = dlvsym(library, name, version);
    if (!declared || (release() < (1 << 16 | 20) && declared != dlsym(library, name))) differs(0);
}

/* Stands for any function of up to ten integers and pointers. */
static size_t passed[10];
static long record(size_t a, size_t b, size_t c, size_t d, size_t e, size_t f, size_t g, size_t h, size_t i, size_t j) {
    size_t all[] = {a, b, c, d, e, f, g, h, i, j};
    for (int n = 0; n < 10; n++) passed[n] = all[n];
    return 77;
}
"#;

/// The rest of the C file.
pub(crate) fn program(statements: &str) -> String {
    format!("{PRELUDE}int main(void) {{\n{statements}}}\n")
}

/// C statements that check what the function's attributes say.
pub(crate) fn checks_of(function: &ForeignItemFn) -> String {
    let name = &function.sig.ident;
    let check = |attribute: &syn::Attribute| match last_name(attribute.path()).as_str() {
        "jump" => jump(function, attribute),
        "version" => {
            let value = &attribute.meta.require_name_value().unwrap().value;
            let Expr::Lit(syn::ExprLit { lit: syn::Lit::CStr(version), .. }) = value else {
                panic!("a version is a C string")
            };
            format!(
                "checked = \"the version of {name}\"; check_version(\"{name}\", {:?});\n",
                version.value()
            )
        }
        _ => String::new(),
    };
    function.attrs.iter().map(check).collect()
}

/// Calls the header's inline function on an object whose only function is the declared one. That must get the same arguments.
/// A call through any other place is a segmentation fault.
fn jump(function: &ForeignItemFn, attribute: &syn::Attribute) -> String {
    let words = attribute.parse_args_with(Punctuated::<Expr, Token![,]>::parse_terminated).unwrap();
    let (Expr::Field(table), Expr::Path(member)) = (&words[0], &words[1]) else {
        panic!("a jump names a table and a member")
    };
    let syn::Member::Named(table_name) = &table.member else { panic!("a table has a name") };
    let member = last_name(&member.path);
    let name = &function.sig.ident;
    let owner = owner_type(function, &table.base);
    let others = 1..function.sig.inputs.len();
    let arguments: String = others.clone().map(|index| format!(", (size_t){index}")).collect();
    let mismatches: String =
        others.map(|index| format!(" || (uint32_t)passed[{index}] != {index}")).collect();
    format!(
        "{{ checked = \"the jump of {name}\";
            signal(SIGSEGV, differs);
            static typeof(*({owner})0) object;
            static typeof(*object.{table_name}) table;
            table.size = sizeof table;
            table.{member} = (void *)record;
            object.{table_name} = &table;
            if ({name}((void *)&object{arguments}) != 77 || passed[0] != (size_t)&object{mismatches}) differs(0);
        }}\n"
    )
}

/// The C type of the pointer in `(*first)` or `(*first.cast::<T>())`, where `first` is the function's first argument.
fn owner_type(function: &ForeignItemFn, base: &Expr) -> String {
    let Some(FnArg::Typed(first)) = function.sig.inputs.first() else {
        panic!("a jump needs an object")
    };
    let Pat::Ident(first_name) = &*first.pat else { panic!("an argument has a name") };
    match base {
        Expr::Paren(inner) => owner_type(function, &inner.expr),
        Expr::Unary(pointer) => owner_type(function, &pointer.expr),
        Expr::Path(named) if named.path.is_ident(&first_name.ident) => c_type(&first.ty),
        Expr::MethodCall(cast) => match cast.turbofish.as_ref().map(|types| &types.args[0]) {
            Some(syn::GenericArgument::Type(owner)) => format!("{} *", c_type(owner)),
            _ => panic!("a cast names its type"),
        },
        _ => panic!("a table is not the first argument's"),
    }
}
