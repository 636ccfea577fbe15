from spendbus.cli.main import main

main()
