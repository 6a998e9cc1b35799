from ldct_ext.apps.cli import main

main()
