# The integrations' extensions. They reach the client only through profd/client/native/api.h.
integration_headers = include_directories('../../clients/c', '../client/native')

python.extension_module(
  '_guard',
  'native/guard.c',
  include_directories: integration_headers,
  install: true,
  subdir: 'profd/integrations',
)

python.extension_module(
  '_layers',
  files(
    'torch/native/backward.c',
    'torch/native/call_site.c',
    'torch/native/call_stack.c',
    'torch/native/cost.c',
    'torch/native/extension.c',
    'torch/native/fast_path.c',
    'torch/native/teardown.c',
  ),
  include_directories: integration_headers,
  install: true,
  subdir: 'profd/integrations/torch',
)
