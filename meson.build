project(
  'profd',
  'c',
  version: '0.1.0',
  meson_version: '>= 1.3',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=release'],
)

if host_machine.system() != 'linux'
  error('profd runs on Linux only')
endif

# Older compilers only warn of a function that some Python's headers lack, and then call it wrongly.
add_project_arguments('-Werror=implicit-function-declaration', language: 'c')

# Inlining across files makes recording a range about 10% quicker.
if meson.get_compiler('c').links('int main(void) { return 0; }', args: '-flto', name: '-flto')
  add_project_arguments('-flto', language: 'c')
  add_project_link_arguments('-flto', language: 'c')
endif

python = import('python').find_installation(pure: false)
client_dir = python.get_install_dir() / 'profd' / 'client'

symbols = meson.project_source_root() / 'clients/c/symbols.map'

# The recording core. One copy serves every binding in a process, and is never unloaded.
# The suffix gives it its soname without symbolic links, which a wheel cannot hold.
core = shared_library(
  'profd',
  files(
    'clients/c/connection.c',
    'clients/c/control.c',
    'clients/c/declarations.c',
    'clients/c/describe.c',
    'clients/c/details.c',
    'clients/c/events.c',
    'clients/c/exit.c',
    'clients/c/labels.c',
    'clients/c/operators.c',
    'clients/c/ptracer.c',
    'clients/c/public.c',
    'clients/c/push_pop.c',
    'clients/c/ring.c',
    'clients/c/session.c',
    'clients/c/table.c',
    'clients/c/threads.c',
  ),
  name_suffix: 'so.1',
  c_args: ['-D_GNU_SOURCE', '-fno-semantic-interposition'],
  link_args: ['-Wl,-z,nodelete', '-Wl,--version-script=' + symbols],
  link_depends: files('clients/c/symbols.map'),
  dependencies: dependency('threads'),
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: client_dir,
)

# The NVTX injection library. NVTX's headers come from a build dependency.
nvtx_headers = run_command(
  python,
  '-c',
  'from importlib.metadata import distribution; print(distribution("nvidia-nvtx").locate_file(""))',
  check: true,
).stdout().strip() / 'nvidia/cu13/include'

shared_module(
  'profd-nvtx',
  files(
    'clients/nvtx/injection.c',
    'clients/nvtx/payloads.c',
    'clients/nvtx/pytorch.c',
    'clients/nvtx/registry.c',
  ),
  c_args: ['-D_GNU_SOURCE', '-isystem', nvtx_headers],
  include_directories: 'clients/c',
  link_with: core,
  link_args: ['-Wl,-z,nodelete', '-Wl,-z,now'],
  dependencies: dependency('threads'),
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: client_dir,
  install_rpath: '$ORIGIN',
)

# The Python binding of the core.
python.extension_module(
  '_native',
  files(
    'profd/client/native/arguments.c',
    'profd/client/native/awaitable.c',
    'profd/client/native/awaits.c',
    'profd/client/native/callers.c',
    'profd/client/native/fast_bound_methods.c',
    'profd/client/native/integrations.c',
    'profd/client/native/json.c',
    'profd/client/native/module.c',
    'profd/client/native/mirror.c',
    'profd/client/native/range.c',
    'profd/client/native/tracks.c',
  ),
  include_directories: 'clients/c',
  link_with: core,
  install_rpath: '$ORIGIN',
  install: true,
  subdir: 'profd/client',
)

# The headers' constants, for Python.
python.extension_module(
  '_layout',
  'profd/client/native/layout.c',
  c_args: '-DPROFD_VERSION="@0@"'.format(meson.project_version()),
  include_directories: 'clients/c',
  install: true,
  subdir: 'profd/client',
)

# It uses the stable ABI, so that `profctl run` can load it into other versions of Python.
python.extension_module(
  '_hooks',
  files('profd/client/native/fatal_signals.c', 'profd/client/native/hooks.c'),
  limited_api: '3.10',
  dependencies: [dependency('dl'), dependency('threads')],
  include_directories: 'clients/c',
  link_with: core,
  install_rpath: '$ORIGIN',
  install: true,
  subdir: 'profd/client',
)

python.extension_module(
  '_columns',
  'profd/trace/columns.c',
  install: true,
  subdir: 'profd/trace',
)

python.extension_module(
  '_nesting',
  'profd/summaries/building/nesting.c',
  install: true,
  subdir: 'profd/summaries/building',
)

python.extension_module(
  '_plain_args',
  'profd/daemon/ingest/shared_memory/plain_args.c',
  include_directories: 'clients/c',
  install: true,
  subdir: 'profd/daemon/ingest/shared_memory',
)

python.extension_module(
  '_remote',
  'profd/sources/stacks/remote.c',
  install: true,
  subdir: 'profd/sources/stacks',
)

subdir('profd/integrations')

install_subdir(
  'profd',
  install_dir: python.get_install_dir(),
  exclude_directories: ['client/native', 'integrations/native', 'integrations/torch/native'],
  exclude_files: [
    'daemon/ingest/shared_memory/plain_args.c',
    'integrations/meson.build',
    'sources/stacks/remote.c',
    'summaries/building/nesting.c',
    'trace/columns.c',
  ],
)
install_data('clients/c/include/profd.h', install_dir: client_dir / 'include')
install_data('clients/perl/lib/Profd.pm', install_dir: client_dir / 'perl')
install_subdir('systemd', install_dir: python.get_install_dir() / 'profd')
install_data('config.toml', install_dir: python.get_install_dir() / 'profd' / 'systemd')
