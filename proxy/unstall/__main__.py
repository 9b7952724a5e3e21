from unstall.cli.main import main

main()
